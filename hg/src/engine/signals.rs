//! Shutting down on SIGINT and SIGTERM.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use petasos_na::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

use super::domain::Domain;
use crate::mutex::lock;

/// How many engines are watching, and the flag that is set while none is. A handler cannot be
/// uninstalled, so the flag has it end the process as the signal would have.
static WATCHING: Mutex<Option<(usize, Arc<AtomicBool>)>> = Mutex::new(None);

/// Ends its thread when it is dropped.
pub(super) struct Watcher(Handle);

impl Watcher {
    fn new(signals: &Signals) -> Result<Self> {
        let mut watching = lock(&WATCHING);
        let (count, unwatched) = match &mut *watching {
            Some(watching) => watching,
            none => {
                let unwatched = Arc::new(AtomicBool::new(false));
                for signal in [SIGINT, SIGTERM] {
                    signal_hook::flag::register_conditional_default(signal, unwatched.clone())?;
                }
                none.insert((0, unwatched))
            }
        };
        *count += 1;
        unwatched.store(false, Ordering::SeqCst);
        Ok(Self(signals.handle()))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // This writes to a socket whose reader may just have gone.
        petasos_na::signal::without_signals(|| self.0.close());
        if let Some((count, unwatched)) = &mut *lock(&WATCHING) {
            *count -= 1;
            unwatched.store(*count == 0, Ordering::SeqCst);
        }
    }
}

/// Has the signals shut `domain` down.
pub(super) fn watch(domain: &Arc<Domain>, grace: Duration) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let (watcher, shared) = (Watcher::new(&signals)?, domain.clone());
    domain.attached(|attached| {
        domain.add_thread(thread::Builder::new().name("petasos-signals".into()).spawn(
            move || {
                let graces = std::iter::once(grace).chain(std::iter::repeat(Duration::ZERO));
                signals.forever().zip(graces).for_each(|(_, grace)| shared.shut_down(grace));
            },
        )?);
        Ok(attached.signals.push(watcher))
    })
}
