//! Another engine, and calls to it.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use petasos::{CallError, EngineHandle, Operation, Result, Undecoded};

use crate::boundary::{
    duration, enter, file_name, free_unless_lent, limited, make, need, text, yield_to,
};
use crate::engine::Engine;
use crate::pending::{Pending, deliver};
use crate::reader::Reader;
use crate::rpc::Rpc;
use crate::status::Status;
use crate::writer::Writer;

/// Another engine. It connects on its first call, and again on the first after its link has ended.
pub enum Peer {
    Own(Box<petasos::Peer>, EngineHandle),
    /// It is lent, and what goes through it is part of this call on any thread.
    Caller(petasos::Call),
}

impl Peer {
    fn of(
        engine: Option<&Engine>,
        find: impl FnOnce(&EngineHandle) -> Result<petasos::Peer>,
    ) -> Result<Self> {
        let engine = &need(engine, "engine")?.handle;
        Ok(Self::Own(Box::new(find(engine)?), engine.clone()))
    }

    pub(crate) fn engine(&self) -> &EngineHandle {
        match self {
            Self::Own(_, engine) => engine,
            Self::Caller(call) => call.engine(),
        }
    }

    fn derive(&self, change: fn(&petasos::Peer) -> petasos::Peer) -> Self {
        let peer = match self {
            Self::Own(peer, _) => change(peer),
            Self::Caller(call) => change(&call.peer()),
        };
        Self::Own(Box::new(peer), self.engine().clone())
    }

    fn operation<T, E>(
        &self,
        make: impl FnOnce(&petasos::Peer) -> Operation<T, E>,
    ) -> Operation<T, E> {
        match self {
            Self::Own(peer, _) => make(peer),
            Self::Caller(call) => call.adopt(make(&call.peer())),
        }
    }

    /// Gives the call to `begin`. An operation is large, so the usual one is made where it is used.
    #[inline(always)]
    fn call<T>(
        &self,
        rpc: &Rpc,
        args: &Writer,
        timeout_ms: i64,
        begin: impl FnOnce(Operation<Undecoded, CallError<Undecoded>>) -> T,
    ) -> T {
        match (self, duration(timeout_ms)) {
            (Self::Own(peer, _), None) => begin(peer.call(rpc.called, args)),
            _ => begin(self.any_call(rpc, args, timeout_ms)),
        }
    }

    #[inline(never)]
    fn any_call(
        &self,
        rpc: &Rpc,
        args: &Writer,
        timeout_ms: i64,
    ) -> Operation<Undecoded, CallError<Undecoded>> {
        limited(self.operation(|it| it.call(rpc.called, args)), timeout_ms)
    }

    fn notify(&self, rpc: &Rpc, args: &Writer, timeout_ms: i64) -> Operation<()> {
        limited(self.operation(|it| it.notify(rpc.called, args)), timeout_ms)
    }
}

#[inline]
fn sendable(args: Option<&Writer>) -> Result<&Writer> {
    static NONE: Writer = Writer::new();
    args.map_or(Ok(&NONE), |args| args.check().map(|()| args))
}

/// Makes the peer at `addr`. This may block to look up a name or to open a fabric.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_peer(
    engine: Option<&Engine>,
    addr: *const c_char,
    peer: Option<&mut MaybeUninit<*mut Peer>>,
) -> Status {
    // SAFETY: the header's rule for text.
    make(peer, || Peer::of(engine, |it| it.peer(unsafe { text(addr, "addr") }?)))
}

/// Makes the peer whose address is in the file at `path`, which need not exist yet. A call reads the
/// file whenever no link is up, so it finds a server that has restarted elsewhere.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_peer_from_file(
    engine: Option<&Engine>,
    path: *const c_char,
    peer: Option<&mut MaybeUninit<*mut Peer>>,
) -> Status {
    // SAFETY: the header's rule for text.
    make(peer, || Peer::of(engine, |it| it.peer_from_file(unsafe { file_name(path) }?)))
}

/// Makes the engine its own peer, whether or not it listens.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_local_peer(
    engine: Option<&Engine>,
    peer: Option<&mut MaybeUninit<*mut Peer>>,
) -> Status {
    make(peer, || Peer::of(engine, EngineHandle::local_peer))
}

/// Makes a copy, which shares the link. That of a call's peer outlasts the call, for as long as the
/// link does.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_clone(
    peer: Option<&Peer>,
    copy: Option<&mut MaybeUninit<*mut Peer>>,
) -> Status {
    make(copy, || Ok(need(peer, "peer")?.derive(petasos::Peer::clone)))
}

/// Makes a copy whose calls wait for their server, and try again until their deadline. A call is
/// repeated only if it did not run, or its RPC is idempotent.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_retrying(
    peer: Option<&Peer>,
    copy: Option<&mut MaybeUninit<*mut Peer>>,
) -> Status {
    make(copy, || Ok(need(peer, "peer")?.derive(petasos::Peer::retrying)))
}

/// Frees a peer. What it has started goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_peer_free(peer: *mut Peer) -> Status {
    // SAFETY: the header's rule for objects.
    unsafe { free_unless_lent(peer, |it| matches!(it, Peer::Caller(_))) }
}

/// Blocks for a round trip, which any engine answers.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_ping(peer: Option<&Peer>, timeout_ms: i64) -> Status {
    enter(|| Ok(limited(need(peer, "peer")?.operation(petasos::Peer::ping), timeout_ms).wait()?))
}

/// Calls `rpc`, blocks until that ends, and puts the reply in `reply`. If the handler fails, this
/// returns its status, with its text.
///
/// `args` may be NULL if there are none, and `reply` if it is not wanted.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_call(
    peer: Option<&Peer>,
    rpc: Option<&Rpc>,
    args: Option<&Writer>,
    timeout_ms: i64,
    mut reply: Option<&mut Reader>,
) -> Status {
    enter(|| {
        reply.iter_mut().for_each(|reply| reply.unload());
        let (peer, rpc) = (need(peer, "peer")?, need(rpc, "rpc")?);
        deliver(peer.call(rpc, sendable(args)?, timeout_ms, Operation::wait), rpc.app_errors, reply)
    })
}

/// Starts such a call. `args` is yours again at once.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_call_start(
    peer: Option<&Peer>,
    rpc: Option<&Rpc>,
    args: Option<&Writer>,
    timeout_ms: i64,
    pending: Option<&mut MaybeUninit<*mut Pending>>,
) -> Status {
    yield_to(pending, null_mut(), || {
        let (peer, rpc) = (need(peer, "peer")?, need(rpc, "rpc")?);
        let started = peer.call(rpc, sendable(args)?, timeout_ms, Operation::start);
        Ok(Box::into_raw(Pending::call(started, rpc.app_errors)))
    })
}

/// Calls `rpc` one way, and blocks until the request has left. Nothing tells whether the handler ran.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_notify(
    peer: Option<&Peer>,
    rpc: Option<&Rpc>,
    args: Option<&Writer>,
    timeout_ms: i64,
) -> Status {
    enter(|| {
        Ok(need(peer, "peer")?.notify(need(rpc, "rpc")?, sendable(args)?, timeout_ms).wait()?)
    })
}

/// Starts such a call. It is sent even if `pending` is cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_notify_start(
    peer: Option<&Peer>,
    rpc: Option<&Rpc>,
    args: Option<&Writer>,
    timeout_ms: i64,
    pending: Option<&mut MaybeUninit<*mut Pending>>,
) -> Status {
    make(pending, || {
        let operation = need(peer, "peer")?.notify(need(rpc, "rpc")?, sendable(args)?, timeout_ms);
        Ok(Pending::one_way(operation.start()))
    })
}
