//! Talking to Mercury, Margo and Thallium.

use std::ffi::c_char;

use petasos::mercury::{self, Dialect as Library};

use crate::boundary::{copy_text, enter, invalid, need, room, text};
use crate::rpc::Rpc;
use crate::status::Status;

/// Which library the other side has registered an RPC with, at a "mercury+" address.
pub type Dialect = i32;

/// MARGO_REGISTER, or MARGO_REGISTER_PROVIDER with the RPC's service. It is the default.
pub const PETASOS_DIALECT_MARGO: Dialect = 0;
/// Thallium's engine.define, whose strings are those of C++.
pub const PETASOS_DIALECT_THALLIUM: Dialect = 1;
/// HG_Register_name.
pub const PETASOS_DIALECT_MERCURY: Dialect = 2;
/// HG_Register, with a number as the id.
pub const PETASOS_DIALECT_MERCURY_ID: Dialect = 3;

/// Sets an RPC's dialect. `id` is for PETASOS_DIALECT_MERCURY_ID, and must otherwise be 0.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_rpc_set_dialect(
    rpc: Option<&mut Rpc>,
    dialect: Dialect,
    id: u64,
) -> Status {
    enter(|| {
        let rpc = need(rpc, "rpc")?;
        let library = match (dialect, id) {
            (PETASOS_DIALECT_MARGO, 0) => Library::Margo,
            (PETASOS_DIALECT_THALLIUM, 0) => Library::Thallium,
            (PETASOS_DIALECT_MERCURY, 0) => Library::Mercury,
            (PETASOS_DIALECT_MERCURY_ID, id) => Library::MercuryId(id),
            _ => {
                return Err(
                    invalid(format!("there is no dialect {dialect} with the id {id}")).into()
                );
            }
        };
        Ok((rpc.called, rpc.served) = (rpc.called.dialect(library), rpc.served.dialect(library)))
    })
}

/// Copies to `buffer` the address for Mercury's own spelling of an address or a protocol, such as
/// "ofi+tcp". If `size` bytes are too few, it fails with PETASOS_TOO_LARGE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_mercury_from_text(
    spelling: *const c_char,
    buffer: *mut c_char,
    size: usize,
) -> Status {
    enter(|| {
        // SAFETY: the header's rule for text.
        let addr = mercury::from_text(unsafe { text(spelling, "spelling") }?)?;
        // SAFETY: the program says how large its buffer is.
        Ok(copy_text(&addr.to_string(), unsafe { room(buffer.cast(), size) }?, None)?)
    })
}

/// Copies to `buffer` what Mercury looks up to reach `addr`, which must have a "mercury+" address among
/// its own. If `size` bytes are too few, it fails with PETASOS_TOO_LARGE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_mercury_to_text(
    addr: *const c_char,
    buffer: *mut c_char,
    size: usize,
) -> Status {
    enter(|| {
        // SAFETY: the header's rule for text.
        let spelling = mercury::to_text(&unsafe { text(addr, "addr") }?.parse()?)?;
        // SAFETY: the program says how large its buffer is.
        Ok(copy_text(&spelling, unsafe { room(buffer.cast(), size) }?, None)?)
    })
}
