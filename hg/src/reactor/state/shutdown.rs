//! Taking a reactor through the stages of its [`Life`].

use std::task::Waker;
use std::time::Duration;

use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind};

use super::State;
use super::endpoints::Endpoints;
use super::life::{Life, closed};
use super::operations::{Manner, Outcome, Stage};
use super::parts::Parts;
use crate::session::{Intake, shutting_down};

/// The end of a reactor.
pub(crate) struct Shutdown<'a>(pub &'a mut State);

impl Shutdown<'_> {
    /// Begins to shut down. A second request can shorten the grace period, but not extend it.
    pub fn begin(&mut self, grace: Duration) {
        let until = self.0.read_clock() + grace;
        match self.0.life {
            Life::Running => {
                (self.0.life, self.0.parts.cx.intake) = (Life::Draining { until }, Intake::Own)
            }
            Life::Draining { until: set } => self.0.life = Life::Draining { until: until.min(set) },
            Life::Lingering { .. } | Life::Closed => {}
        }
    }

    /// Goes on to the next stage, if it is time.
    pub(super) fn advance(&mut self) {
        let due = self.next_stage();
        let Parts { links, cx, core, .. } = &self.0.parts;
        match self.0.life {
            Life::Draining { .. } if cx.now >= due => {
                self.0.life = Life::Lingering { until: cx.now + cx.limits.linger };
                self.cancel_everything();
            }
            Life::Lingering { until }
                if (cx.now >= until || links.are_drained(&mut self.0.endpoints))
                    && core.may_close() =>
            {
                self.close()
            }
            _ => {}
        }
    }

    /// Fails every call from a peer, and every operation but those that outlast the grace period.
    fn cancel_everything(&mut self) {
        self.0.parts.cx.intake = Intake::None;
        self.0.parts.admission.refuse_all(&shutting_down());
        self.0.settle();
        self.0.parts.links.fail_calls(&shutting_down().mark_as_run());
        for id in self.0.parts.operations.ids() {
            match self.0.parts.operations.running(id).map(|operation| &operation.stage) {
                Some(Stage::Call(Manner::OneWay | Manner::Patient)) => {}
                Some(Stage::Reclaim(_) | Stage::Close) => {}
                _ => self.0.parts.abort(id, closed()),
            }
        }
    }

    /// Skips to the last stage.
    pub fn close(&mut self) {
        let before = std::mem::replace(&mut self.0.life, Life::Closed);
        if before.is_working() {
            self.0.parts.core.broadcast(|state| Shutdown(state).begin(Duration::ZERO));
        }
        for link in self.0.parts.links.table.ids() {
            self.0
                .parts
                .links
                .fail(link, Error::new(ErrorKind::ShutDown, "the engine was shut down"));
        }
        self.0.parts.admission.refuse_all(&shutting_down());
        self.0.settle();
        // With the providers gone, nothing touches the memory that they had.
        self.0.endpoints = Endpoints::default();
        self.0.parts.cx.bulk.close();
        self.0.settle();
        for id in self.0.parts.operations.ids() {
            match self.0.parts.operations.running(id).map(|operation| &operation.stage) {
                Some(Stage::Close) => self.0.parts.finish(id, Ok(Outcome::Done)),
                _ => self.0.parts.abort(id, closed()),
            }
        }
        self.0.parts.links.agenda.dirty.clear();
        self.0
            .parts
            .garbage
            .push(Box::new((std::mem::take(&mut self.0.tasks), self.0.patrol.close())));
        if !before.is_closed() {
            self.0.parts.core.on_closed();
        }
        self.0.parts.send_errands();
    }

    /// A closed engine has no more rounds, so this delivers its results, and lets go of its service.
    pub fn last_wakers(&mut self) -> Vec<Waker> {
        self.0.parts.admission.refuse_all(&shutting_down());
        self.0.settle();
        self.0.parts.garbage.extend(self.0.service.take().map(|service| service as Box<dyn Send>));
        self.0.parts.operations.deliver();
        std::mem::take(&mut self.0.parts.operations.wakers)
    }

    /// When the next stage may come.
    pub(super) fn next_stage(&mut self) -> Time {
        let Parts { cx, core, .. } = &mut self.0.parts;
        let busy = self.0.life != Life::Running && core.has_calls_left(cx.buffered > 0);
        self.0.life.due(busy, cx.now)
    }
}
