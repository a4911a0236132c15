use std::time::Duration;

use fabricast_wire::{Terms, record};

use crate::{Error, History, Name};

/// For [`Broker::publisher_with`](crate::Broker::publisher_with).
///
/// ```
/// use std::time::Duration;
/// use fabricast::{History, PublisherOptions};
///
/// # let broker = fabricast::Broker::start(Default::default())?;
/// let options = PublisherOptions::new()
///     .history(History::LastPerKey)
///     .max_hold(Duration::from_millis(50))
///     .always_wait_for("recorder");
/// let mut quotes = broker.publisher_with::<f64>("quotes", options)?;
/// quotes.publish_keyed_blocking("EURUSD", &1.08)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PublisherOptions {
    terms: Terms,
    always_wait_for: Vec<String>,
    pub(crate) has_timestamps: bool,
}

impl PublisherOptions {
    /// No history, no timestamps, and no limits: it waits for its slowest subscriber.
    pub fn new() -> Self {
        Self::default()
    }

    /// What to keep for subscribers that come late, within `max_history_size`.
    pub fn history(mut self, history: History) -> Self {
        self.terms.history = Some(history);
        self
    }

    /// Stops waiting for a node that has held the publisher back for this long, until it catches
    /// up. It gets a gap for what it misses, and `flush` names it.
    pub fn max_hold(mut self, longest: Duration) -> Self {
        self.terms.max_hold = Some(longest);
        self
    }

    /// Adds a node to which [`max_hold`](Self::max_hold) does not apply.
    pub fn always_wait_for(mut self, node: impl Into<String>) -> Self {
        self.always_wait_for.push(node.into());
        self
    }

    /// Sends no faster than this, even within one message. Each counts up to 23 bytes more than
    /// its length.
    pub fn bytes_per_second(mut self, rate: u64) -> Self {
        self.terms.bytes_per_second = Some(rate as f64);
        self
    }

    /// Sends no more messages than this.
    pub fn messages_per_second(mut self, rate: f64) -> Self {
        self.terms.messages_per_second = Some(rate);
        self
    }

    /// Has each message carry the system's time, for [`Sample::sent_at`](crate::Sample::sent_at).
    pub fn timestamps(mut self) -> Self {
        self.has_timestamps = true;
        self
    }

    pub(crate) fn into_terms(self, max_history: usize) -> Result<Terms, Error> {
        let Self { mut terms, always_wait_for, .. } = self;
        let least = match terms.history {
            Some(History::Messages(count)) => count.saturating_mul(record::size(0) as u64),
            Some(History::Bytes(bytes)) => bytes as u64,
            _ => 0,
        };
        let is_rate = |rate: f64| (0.001..=1e15).contains(&rate);
        if let Some(history) = terms.history.filter(|_| least > max_history as u64) {
            return Err(Error::HistoryTooLarge { history, limit: max_history });
        } else if !terms.bytes_per_second.into_iter().chain(terms.messages_per_second).all(is_rate)
        {
            return Err(Error::Options("a rate must be from 0.001 to 10^15 a second"));
        } else if terms.max_hold.is_none() && !always_wait_for.is_empty() {
            return Err(Error::Options(
                "`always_wait_for` names exceptions to `max_hold`, which is not set",
            ));
        }
        terms.always_wait_for =
            always_wait_for.iter().map(|it| Name::new(it)).collect::<Result<_, _>>()?;
        Ok(terms)
    }
}
