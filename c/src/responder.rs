//! Replying later.

use crate::boundary::{enter, need};
use crate::handler::Serving;
use crate::reply::{Refusal, Reply};
use crate::status::Status;
use crate::writer::Writer;

/// The duty to answer a call. Until it is done, the call counts against the engine's limits, even if
/// its caller has gone.
pub struct Responder {
    pub(crate) serving: Serving,
    pub(crate) to: petasos::Responder<Reply, Refusal>,
}

/// Answers as a petasos_handler does that has written `reply` and returns `status`, and frees the
/// responder. `reply` stays yours, and may be NULL if it is empty. This does not block, and does not
/// tell whether the caller still waits.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_responder_send(
    responder: Option<Box<Responder>>,
    status: Status,
    reply: Option<&Writer>,
) -> Status {
    enter(|| {
        let Responder { serving, to } = *need(responder, "responder")?;
        let mut copy = Reply::new();
        reply.inspect(|reply| copy.copy_from(reply));
        Ok(to.send(serving.answer(status, copy)))
    })
}
