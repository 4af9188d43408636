//! The deadline, the cancellation and the depth that the steps of a task share.

use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::Time;

use crate::reactor::Anchor;
use crate::reactor::state::Terms;

#[derive(Clone)]
pub(crate) struct Scope {
    pub anchor: Arc<Anchor>,
    terms: Terms,
    deadline: Time,
}

impl Scope {
    /// The scope of an operation that starts now.
    pub fn new(anchor: Arc<Anchor>, terms: Terms) -> Self {
        let default = Time::nanos_in(anchor.settings.config.limits.timeout);
        let (limit, default) =
            terms.parent.map_or((Time::NEVER, default), |parent| (parent.deadline, u64::MAX));
        let deadline = anchor.now().plus_nanos(terms.timeout.unwrap_or(default)).min(limit);
        Self { anchor, terms, deadline }
    }

    pub fn remaining(&self) -> Duration {
        self.deadline - self.anchor.now()
    }

    /// Whether its time is up, or the call that it is part of is cancelled.
    pub fn is_over(&self) -> bool {
        self.remaining().is_zero()
            || self.terms.parent.is_some_and(|parent| self.anchor.check(&parent).is_err())
    }

    /// The same, but over after `time` at the latest.
    pub fn limited(&self, time: Duration) -> Self {
        Self { deadline: self.deadline.min(self.anchor.now() + time), ..self.clone() }
    }

    /// The terms of a step that starts now.
    pub fn terms(&self) -> Terms {
        Terms { timeout: Some(self.deadline.nanos_since(self.anchor.now())), ..self.terms }
    }
}
