//! Building an engine.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use petasos::{Addr, Config, Result};
use toml::{Table, Value};

use crate::boundary::{enter, free, invalid, make, need, text, yield_to};
use crate::engine::Engine;
use crate::status::{Moment, PETASOS_OK, Status};

/// The addresses and settings of an engine that is to be built.
#[derive(Default)]
pub struct Builder {
    listen: Vec<Addr>,
    facing: Vec<Addr>,
    /// What the program has set, and that with the defaults.
    settings: Table,
    config: Config,
    manual: bool,
}

/// Registers the handlers of an engine before any peer is let in.
pub type Prepare = Option<unsafe extern "C" fn(engine: *const Engine, data: *mut c_void) -> Status>;

impl Builder {
    fn configure(&mut self, text: &str) -> Result<()> {
        let refused = |error: toml::de::Error| {
            invalid(format_args!("cannot use the settings: {}", error.to_string().trim_end()))
        };
        let mut settings = self.settings.clone();
        merge(&mut settings, text.trim_start_matches('\u{feff}').parse().map_err(refused)?);
        self.config = settings.clone().try_into().map_err(refused)?;
        Ok(self.settings = settings)
    }

    fn build(&self, prepare: impl FnOnce(&Engine) -> Result<()>) -> Result<*mut Engine> {
        let builder = petasos::Engine::builder().config(self.config.clone());
        let builder = self.listen.iter().fold(builder, petasos::Builder::listen);
        let builder = self.facing.iter().fold(builder, petasos::Builder::listen_facing);
        let mut made = None;
        let owner = builder
            .background(!self.manual)
            .build_with(|handle| prepare(made.insert(Arc::new(Engine::new(handle.clone())))));
        match (made, owner) {
            (Some(engine), Ok(owner)) => Ok(engine.start(owner)),
            (engine, owner) => {
                engine.inspect(|engine| engine.close());
                owner.map(|_| null_mut())
            }
        }
    }
}

fn merge(all: &mut Table, more: Table) {
    for (key, value) in more {
        match (all.get_mut(&key), value) {
            (Some(Value::Table(all)), Value::Table(more)) => merge(all, more),
            (_, value) => _ = all.insert(key, value),
        }
    }
}

/// Makes an engine with the default settings. It listens at `listen`, or nowhere if that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_new(
    listen: *const c_char,
    engine: Option<&mut MaybeUninit<*mut Engine>>,
) -> Status {
    yield_to(engine, null_mut(), || {
        // SAFETY: the header's rule for text.
        let addr = (!listen.is_null()).then(|| unsafe { text(listen, "listen") }?.parse());
        Builder { listen: Vec::from_iter(addr.transpose()?), ..Builder::default() }
            .build(|_| Ok(()))
    })
}

/// Makes a builder, with the default settings and no address.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_builder_new(builder: Option<&mut MaybeUninit<*mut Builder>>) -> Status {
    make(builder, || Ok(Builder::default()))
}

/// Listens at `addr` too. Port 0, or no name, picks a free one, and a bare scheme such as "tcp://"
/// listens on loopback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_builder_listen(
    builder: Option<&mut Builder>,
    addr: *const c_char,
) -> Status {
    // SAFETY: the header's rule for text.
    enter(|| Ok(need(builder, "builder")?.listen.push(unsafe { text(addr, "addr") }?.parse()?)))
}

/// Listens so that `server` and its neighbours can connect. A client needs this only if its handles
/// are passed on to other servers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_builder_listen_facing(
    builder: Option<&mut Builder>,
    server: *const c_char,
) -> Status {
    // SAFETY: the header's rule for text.
    enter(|| Ok(need(builder, "builder")?.facing.push(unsafe { text(server, "server") }?.parse()?)))
}

/// Changes the settings that `toml` names, as in "limits.timeout = '5s'", and keeps the others. It
/// may be a whole configuration file. After an error nothing has changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_builder_configure(
    builder: Option<&mut Builder>,
    toml: *const c_char,
) -> Status {
    // SAFETY: the header's rule for text.
    enter(|| Ok(need(builder, "builder")?.configure(unsafe { text(toml, "toml") }?)?))
}

/// Sets whether a background thread drives the engine while no thread waits on it, as it does by
/// default. Without one, nothing happens outside petasos_engine_progress and the functions that block.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_builder_background(
    builder: Option<&mut Builder>,
    background: bool,
) -> Status {
    enter(|| Ok(need(builder, "builder")?.manual = !background))
}

/// Builds an engine, which is listening when this returns.
///
/// `prepare` may be NULL. Otherwise it is called with the new engine and `data` before any peer is let
/// in, so that no call finds a handler missing. If it fails, so does this, and that engine is gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_builder_build(
    builder: Option<&Builder>,
    prepare: Prepare,
    data: *mut c_void,
    engine: Option<&mut MaybeUninit<*mut Engine>>,
) -> Status {
    yield_to(engine, null_mut(), || {
        let began = Moment::now();
        need(builder, "builder")?.build(|engine| {
            // SAFETY: the program passed this function to be called so.
            match prepare.map_or(PETASOS_OK, |prepare| unsafe { prepare(engine, data) }) {
                PETASOS_OK => Ok(()),
                status => Err(began.error_for(status)),
            }
        })
    })
}

/// Frees a builder. Its engines go on.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_builder_free(builder: Option<Box<Builder>>) -> Status {
    free(builder)
}
