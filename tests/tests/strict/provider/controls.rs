//! What a test may ask of the provider. Each concerns all of the process, so such a test runs alone.

use std::sync::Arc;

use super::{Damage, world};

/// Has every endpoint report an error that belongs to no operation, as efa's do.
pub fn report_stray_errors() {
    let mut world = world();
    for id in world.names.values().copied().collect::<Vec<_>>() {
        world.report_stray_error(id, libc::EIO);
    }
}

pub fn unread_events() -> usize {
    let world = world();
    world.queues.0.values().filter(|it| it.is_for_events).map(|it| it.entries.len()).sum()
}

/// Has the regions that begin with `memory` fail to close, and their keys go on working.
pub fn keep_open(memory: &[u8]) {
    world().stuck.push(memory.as_ptr().addr());
}

pub fn set_damage(damage: Option<Damage>) {
    world().damage = damage;
}

/// Has `hook` run whenever `len` bytes are about to be registered.
pub fn before_registering(len: usize, hook: impl Fn() + Send + Sync + 'static) {
    let _earlier = world().hook.replace((len, Arc::new(hook)));
}

/// How many regions have ever been registered.
pub fn registrations() -> usize {
    world().registrations
}

/// The most receives that any one queue has waiting.
pub fn most_receives() -> usize {
    world().endpoints.0.values().map(|it| it.receives.len()).max().unwrap_or(0)
}

/// How many addresses all vectors hold.
pub fn addresses() -> usize {
    world().vectors.0.values().flatten().flatten().count()
}
