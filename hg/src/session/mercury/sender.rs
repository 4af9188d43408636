//! Making a message of a draft: lending the memory of its handles, and the message itself if it is long.

use petasos_bulk::Handle;
use petasos_bulk::protocol::{Loan, Loans, Resources, Terms};
use petasos_na::provider::Label;
use petasos_na::{Error, ErrorKind, Payload, Result};
use zerocopy::IntoBytes;

use super::headers::{Bytes, Framing, Layout};
use crate::codec::Draft;
use crate::session::outbox::Outbox;
use crate::session::{Context, Wire};

/// What the descriptor of one run of memory takes, with its length.
const DESCRIPTOR: usize = 96;

#[derive(Default)]
pub(super) struct Sender {
    pub outbox: Outbox,
    pub loans: Loans,
    /// Our endpoint's, for handles that are bound to it.
    pub name: Vec<u8>,
    /// The longest message.
    pub max_message: usize,
}

/// What a message has lent.
#[derive(Default)]
pub(super) struct Lent {
    pub handles: Vec<Loan>,
    /// The message itself, if it was too long to send, and its length.
    pub overflow: Option<(Loan, usize)>,
}

impl Lent {
    /// The peer is done with all of it.
    pub fn end(self, bulk: &mut Resources) {
        self.handles.into_iter().chain(self.overflow.map(|it| it.0)).for_each(|it| it.end(bulk));
    }

    /// The peer will never say that it is done. If its process `is_gone`, that frees the message,
    /// whose handle it had no way to pass on.
    pub fn write_off(self, is_gone: bool, bulk: &mut Resources) {
        self.handles.into_iter().for_each(|loan| loan.write_off(bulk));
        let ending = if is_gone { Loan::end } else { Loan::write_off };
        self.overflow.into_iter().for_each(|(loan, _)| ending(loan, bulk));
    }
}

impl Sender {
    /// Queues a message that has no body.
    pub fn push(&mut self, label: Label, headers: impl FnOnce(&mut Bytes)) {
        let mut frame = Bytes::from_slice(label.as_bytes());
        headers(&mut frame);
        self.outbox.push(Payload::from_slice(&frame));
    }

    /// Tells the peer that its long message has been pulled, or is not wanted.
    pub fn acknowledge(&mut self, tag: u32) {
        self.push(Label::new(Label::EXPECTED, tag), |frame| frame.push(0));
    }

    /// Sends or queues the message whose body is `lead` and then `draft`.
    pub fn send(
        &mut self,
        (label, layout): (Label, Layout),
        headers: impl FnOnce(Framing, &mut Bytes),
        (lead, draft): (&[u8], Draft<'_>),
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> Result<Lent> {
        let (mut head, mut lent) = (Bytes::from_slice(label.as_bytes()), Lent::default());
        let (room, mut whole) = (self.max_message - layout.len(), Payload::default());
        let (mut framing, mut parts) =
            (Framing { overflows: false, checksum: 0 }, [lead, draft.bytes]);
        if draft.holes.is_empty() && lead.len() + draft.bytes.len() <= room {
            framing.checksum = layout.checksum(&parts);
        } else {
            let rma = wire.rma().ok_or_else(|| Error::other("the link has ended"))?;
            let terms = &mut Terms { rma, now: cx.now, bulk: &mut cx.bulk };
            let made = self.fill_holes((lead, &draft), room, &mut whole, &mut lent, terms);
            framing =
                Framing { overflows: whole.len() > room, checksum: layout.checksum(&[&whole]) };
            let made = made.and_then(|()| match framing.overflows {
                true => self.overflow(&mut whole, &mut lent, terms),
                false => Ok(()),
            });
            if let Err(error) = made {
                lent.end(&mut cx.bulk);
                return Err(error);
            }
            parts = [&[], &whole];
        }
        headers(framing, &mut head);
        head.extend_from_slice(parts[0]);
        if self.outbox.is_clear() {
            self.outbox.send_or_keep(wire, &head, parts[1]);
        } else {
            self.outbox.push([&head, parts[1]].concat().into());
        }
        whole.reset();
        Ok(lent)
    }

    fn fill_holes(
        &mut self,
        (lead, Draft { bytes, holes }): (&[u8], &Draft<'_>),
        room: usize,
        whole: &mut Payload,
        lent: &mut Lent,
        terms: &mut Terms<'_>,
    ) -> Result<()> {
        whole.append(lead)?;
        let mut done = 0;
        for (index, hole) in holes.iter().enumerate() {
            let at = hole.at.get() as usize;
            whole.append(&bytes[done..at])?;
            done = at;
            let taken = whole.len() + 8 + bytes.len() - at + DESCRIPTOR * (holes.len() - index - 1);
            let owner = (hole.is_bound != 0).then_some(&self.name[..]);
            let (descriptor, loan) =
                self.loans.lend(hole.wanted, (owner, room.saturating_sub(taken)), terms)?;
            lent.handles.push(loan);
            append_handle(&descriptor, whole)?;
        }
        whole.append(&bytes[done..])
    }

    /// Lends `whole`, and puts a handle to it in its place.
    fn overflow(&self, whole: &mut Payload, lent: &mut Lent, terms: &mut Terms<'_>) -> Result<()> {
        let len = whole.len();
        let (descriptor, loan) = self.loans.lend_message(std::mem::take(whole), terms)?;
        lent.overflow = Some((loan, len));
        append_handle(&descriptor, whole)
    }
}

fn append_handle(descriptor: &[u8], to: &mut Payload) -> Result<()> {
    to.append(&(descriptor.len() as u64).to_le_bytes()).and_then(|()| to.append(descriptor))
}

/// The handle that stands for the body of a peer's long message, and that body's length.
pub(super) fn read_overflow(body: &[u8], cx: &Context) -> Result<(Handle, usize)> {
    let handle = Handle::from_mercury(body.get(8..).unwrap_or_default());
    let handle = handle.map_err(|reason| Error::new(ErrorKind::Protocol, reason))?;
    match usize::try_from(handle.size()).unwrap_or(usize::MAX) {
        len if len <= cx.limits.max_message() => Ok((handle, len)),
        len => Err(crate::limits::too_large(len, cx.limits.max_message(), "receiver")),
    }
}
