//! The definition of an RPC.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use petasos::Undecoded;

use crate::boundary::{enter, free, make, need, text};
use crate::reply::{Refusal, Reply};
use crate::status::Status;
use crate::writer::Writer;

/// A remote procedure, which client and server define alike. Calls and registrations copy it.
#[derive(Clone, Copy)]
pub struct Rpc {
    pub(crate) called: petasos::Rpc<Writer, Undecoded, Undecoded>,
    pub(crate) served: petasos::Rpc<Undecoded, Reply, Refusal>,
    pub(crate) app_errors: bool,
}

fn change(rpc: Option<&mut Rpc>, change: impl FnOnce(Rpc) -> Rpc) -> Status {
    enter(|| Ok(need(rpc, "rpc").map(|rpc| *rpc = change(*rpc))?))
}

/// Makes the RPC of this name, at version 1, in service 0. Each different name is kept until the
/// process ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_rpc_new(
    name: *const c_char,
    rpc: Option<&mut MaybeUninit<*mut Rpc>>,
) -> Status {
    make(rpc, || {
        // SAFETY: the header's rule for text.
        let called = petasos::Rpc::with_name(unsafe { text(name, "name") }?);
        Ok(Rpc { called, served: petasos::Rpc::new(called.name()), app_errors: false })
    })
}

/// Sets its version. A server answers only those that it has registered, and may register several.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_rpc_set_version(rpc: Option<&mut Rpc>, version: u16) -> Status {
    change(rpc, |it| Rpc {
        called: it.called.version(version),
        served: it.served.version(version),
        ..it
    })
}

/// Sets which instance of its service it belongs to. Each has handlers of its own. To Margo, this is
/// the provider's id.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_rpc_set_service(rpc: Option<&mut Rpc>, id: u16) -> Status {
    change(rpc, |it| Rpc { called: it.called.service(id), served: it.served.service(id), ..it })
}

/// Sets how many of its calls a server runs at once. More wait their turn.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_rpc_set_max_calls(rpc: Option<&mut Rpc>, count: usize) -> Status {
    change(rpc, |it| Rpc { served: it.served.max_calls(count), ..it })
}

/// Declares it harmless to run twice. A retrying peer then repeats a call even if that may have run.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_rpc_set_idempotent(rpc: Option<&mut Rpc>) -> Status {
    change(rpc, |it| Rpc { called: it.called.idempotent(), ..it })
}

/// Declares that its errors have a type of their own, as with the third parameter of Rust's `Rpc`.
///
/// A handler then fails by writing such a value as its reply, and returning PETASOS_APP_ERROR. The
/// caller gets that status, and reads the value from the reply. Any other failure of the handler
/// reaches it as PETASOS_ENCODING, with the text.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_rpc_set_app_errors(rpc: Option<&mut Rpc>) -> Status {
    change(rpc, |it| Rpc { app_errors: true, ..it })
}

/// Frees it. Its handlers stay registered.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_rpc_free(rpc: Option<Box<Rpc>>) -> Status {
    free(rpc)
}
