//! Looks at how far subscribers have taken a stream, while its publisher wants to know. Looking
//! spares them from having to ring after each message.

use std::time::Duration;

use crate::Time;

const SHORTEST_WAIT: Duration = Duration::from_micros(200);
const LONGEST_WAIT: Duration = Duration::from_millis(100);

pub struct Watch {
    until: u64,
    reported: Option<u64>,
    /// When there was last a question, or anything to report.
    stirred_at: Time,
    pub due: Time,
}

impl Watch {
    pub fn new() -> Self {
        Self { until: 0, reported: None, stirred_at: Time::ZERO, due: Time::NEVER }
    }

    /// Gives the time of the next look, if that has moved forward.
    pub fn ask(&mut self, until: u64, now: Time) -> Option<Time> {
        (self.until, self.stirred_at) = (self.until.max(until), now);
        let due = Some(now + SHORTEST_WAIT).filter(|due| *due < self.due)?;
        self.due = due;
        Some(due)
    }

    /// True if it is news. The next look comes an eighth of the silence later.
    pub fn look(&mut self, taken: Option<u64>, now: Time) -> bool {
        let is_news = std::mem::replace(&mut self.reported, taken) != taken;
        if is_news {
            self.stirred_at = now;
        }
        let wait = ((now - self.stirred_at) / 8).clamp(SHORTEST_WAIT, LONGEST_WAIT);
        self.due = if taken.is_some_and(|it| it < self.until) { now + wait } else { Time::NEVER };
        is_news
    }
}
