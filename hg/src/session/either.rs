//! A session of either kind, as its link holds it.

use petasos_bulk::protocol::{Resources, Transfers};
use petasos_bulk::shares::Tenant;
use petasos_bulk::{Offers, OperationId};
use petasos_na::{Error, Payload, Result};

use super::{Arrival, Context, Inbound, Outbound, Session, Turn, Wire, mercury};

#[expect(
    clippy::large_enum_variant,
    reason = "a small call must not follow a pointer to its session"
)]
// A tag of its own is quicker to test than a niche.
#[repr(u8)]
pub(crate) enum AnySession {
    Petasos(Session),
    Mercury(Box<mercury::Session>),
}

macro_rules! forward {
    ($(fn $name:ident($self:ident: $this:ty $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        pub fn $name($self: $this $(, $argument: $type)*) $(-> $result)? {
            match $self {
                Self::Petasos(session) => session.$name($($argument),*),
                Self::Mercury(session) => session.$name($($argument),*),
            }
        }
    )*};
}

impl AnySession {
    pub fn new(tenant: Tenant, is_mercury: bool) -> Self {
        match is_mercury {
            true => Self::Mercury(Box::new(mercury::Session::new(tenant))),
            false => Self::Petasos(Session::new(tenant)),
        }
    }

    /// For the shortcuts that only Petasos's own protocol has.
    #[inline]
    pub fn petasos(&mut self) -> Option<&mut Session> {
        match self {
            Self::Petasos(session) => Some(session),
            Self::Mercury(_) => {
                std::hint::cold_path();
                None
            }
        }
    }

    #[inline]
    pub fn is_own(&self) -> bool {
        matches!(self, Self::Petasos(session) if session.is_own())
    }

    forward! {
        fn reconnect(self: &mut Self);
        fn is_ready(self: &Self) -> bool;
        fn call(self: &mut Self, call: Outbound, payload: Payload, offers: Offers);
        fn reply(
            self: &mut Self, call: (u16, u64), payload: &mut Payload, wire: &mut impl Wire,
            cx: &mut Context
        ) -> bool;
        fn fail(self: &mut Self, call: (u16, u64), error: &Error);
        fn fail_all(self: &mut Self, error: &Error);
        fn send(self: &mut Self, wire: &mut impl Wire, cx: &mut Context) -> Result<Turn>;
        fn on_writable(self: &mut Self);
        fn is_full(self: &Self) -> bool;
        fn queued_calls(self: &Self) -> usize;
        fn has_unsent(self: &Self) -> bool;
        fn serving(self: &Self) -> usize;
        fn is_held_up(self: &mut Self) -> bool;
        fn is_busy(self: &Self) -> bool;
        fn probe(self: &mut Self);
        fn tick(self: &mut Self, unused: bool, cx: &mut Context) -> Result<bool>;
        fn say_goodbye(self: &mut Self, cause: &Error, wire: &mut impl Wire);
        fn close(self: &mut Self, cause: &Error, cx: &mut Context);
    }

    pub fn handle_frame(&mut self, frame: &[u8], cx: &mut Context) -> Result<Option<Arrival>> {
        match self {
            Self::Petasos(session) => session.handle_frame(frame, cx),
            Self::Mercury(session) => Ok(session.handle_frame(frame, cx)).map(|()| None),
        }
    }

    pub fn on_fetched(
        &mut self,
        number: u64,
        bytes: Result<Vec<u8>>,
        cx: &mut Context,
    ) -> Result<Option<(Inbound, Payload)>> {
        match self {
            Self::Petasos(session) => session.on_fetched(number != 0, bytes, cx),
            Self::Mercury(session) => Ok(session.on_fetched(number, bytes, cx)).map(|()| None),
        }
    }

    pub fn abort_call(&mut self, id: OperationId, slot: Option<u16>, bulk: &mut Resources) -> bool {
        match self {
            Self::Petasos(session) => session.abort_call(id, slot),
            Self::Mercury(session) => session.abort_call(id, slot, bulk),
        }
    }

    pub fn transfers<R>(&mut self, act: impl FnOnce(&mut Transfers) -> R) -> R {
        match self {
            Self::Petasos(session) => session.transfers(act),
            Self::Mercury(session) => session.transfers(act),
        }
    }

    pub fn accesses(&self) -> Box<dyn Iterator<Item = OperationId> + '_> {
        match self {
            Self::Petasos(session) => Box::new(session.accesses()),
            Self::Mercury(session) => Box::new(session.accesses()),
        }
    }
}
