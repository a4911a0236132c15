//! Closing every publisher, noting what did not arrive, and saying goodbye.

use std::time::Duration;

use fabricast_wire::{Name, StreamId, Time, Topic};

use super::State;
use crate::handoff::lock;
use crate::owners::Signal;

/// How long a goodbye may take.
const FAREWELL: Duration = Duration::from_secs(1);

/// How long a shutdown waits for subscribers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    InAll(Duration),
    /// For as long as they make progress, and then this long.
    Idle(Duration),
}

/// What one publisher could not deliver before its broker stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Undelivered {
    pub topic: Topic,
    /// Those that are not known to have all of it.
    pub nodes: Vec<Name>,
}

pub(super) enum Phase {
    Running,
    Closing(Patience),
    Lingering { until: Time, patience: Patience },
    Leaving { until: Time },
    Stopped,
}

impl Phase {
    pub fn deadline(&self) -> Option<Time> {
        match *self {
            Self::Lingering { until, .. } | Self::Leaving { until } => Some(until),
            Self::Running | Self::Closing(_) | Self::Stopped => None,
        }
    }

    #[inline]
    pub fn note_progress(&mut self, now: Time) {
        if let Self::Lingering { until, patience: Patience::Idle(time) } = self {
            *until = now + *time;
        }
    }

    /// A later deadline can only hasten a shutdown that has begun.
    pub fn ask(&mut self, asked: Patience, now: Time) {
        match (&mut *self, asked) {
            (Self::Running, _) | (Self::Closing(Patience::Idle(_)), _) => {
                *self = Self::Closing(asked)
            }
            (Self::Lingering { until, patience }, Patience::InAll(time)) => {
                (*until, *patience) = ((now + time).min(*until), asked)
            }
            _ => {}
        }
    }
}

impl State {
    /// True if it took a step.
    #[cold]
    pub(super) fn advance_shutdown(&mut self) -> bool {
        self.phase = match self.phase {
            Phase::Closing(patience @ (Patience::InAll(time) | Patience::Idle(time))) => {
                self.close_publishers();
                Phase::Lingering { until: self.now + time, patience }
            }
            Phase::Lingering { until, .. } if !self.node.has_streams() || until <= self.now => {
                self.node.leave();
                let streams = self.publishers.streams();
                streams.iter().for_each(|&stream| self.node.report_audience(stream));
                self.dispatch();
                streams.into_iter().for_each(|stream| self.note_undelivered(stream, false));
                Phase::Leaving { until: self.now + FAREWELL }
            }
            Phase::Leaving { until } if self.node.is_gone() || until <= self.now => {
                self.supervisor.do_send(Signal::Stop);
                Phase::Stopped
            }
            _ => return false,
        };
        true
    }

    /// A stream that has finished may still have passed nodes by.
    pub(super) fn note_undelivered(&self, stream: StreamId, has_finished: bool) {
        if matches!(self.phase, Phase::Closing(_) | Phase::Lingering { .. }) {
            let lacking =
                self.publishers.lacking(stream, has_finished).filter(|it| !it.1.is_empty());
            // A broker that is dropped has no other way to say so.
            lacking
                .iter()
                .for_each(|(topic, nodes)| tracing::warn!(%topic, ?nodes, "not all was delivered"));
            lock(&self.hub.undelivered)
                .extend(lacking.map(|(topic, nodes)| Undelivered { topic, nodes }));
        }
    }
}
