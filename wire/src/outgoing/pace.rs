//! A publisher's own rate limit. It spaces frames, so it holds within a long message too.

use super::log::Log;
use crate::bucket::Bucket;
use crate::id::Position;
use crate::{Payload, Terms, Time, record};

/// How far the publisher may write ahead, in seconds of the rate.
const LEAD: f64 = 0.02;

pub struct Pace {
    bytes: Option<Bucket>,
    messages: Option<Bucket>,
    /// The end of the messages that are paid for.
    counted: Position,
    /// What lies before this offset may be sent.
    pub allowed: u64,
}

impl Pace {
    pub fn new(terms: &Terms, now: Time) -> Self {
        let [bytes, messages] = [terms.bytes_per_second, terms.messages_per_second]
            .map(|rate| rate.map(|rate| Bucket::new(rate, now)));
        Self { bytes, messages, counted: Position::default(), allowed: 0 }
    }

    pub fn advance<B: Payload>(&mut self, log: &Log<B>, now: Time) {
        match &mut self.messages {
            Some(bucket) => {
                while let Some((segment, index)) = log.records_at(self.counted.offset) {
                    let (rest, before) = (&segment[index..], self.counted);
                    if record::is_end(rest) {
                        self.counted = log.end();
                    }
                    for record in record::messages(rest).take(bucket.fill(now) as usize) {
                        self.counted.offset += record.len() as u64;
                        self.counted.sequence += 1;
                        bucket.spend(1);
                    }
                    if self.counted == before {
                        break;
                    }
                }
                bucket.fill(now);
            }
            None => self.counted = log.end(),
        }
        let mut more = self.counted.offset - self.allowed;
        if let Some(bucket) = &mut self.bytes {
            more = more.min(bucket.fill(now).next_multiple_of(record::ALIGN as u64));
            bucket.spend(more);
        }
        self.allowed += more;
    }

    /// When more will be allowed, if the rate is in the way.
    pub fn ready_at(&self) -> Option<Time> {
        self.bytes.iter().chain(&self.messages).filter_map(Bucket::ready_at).min()
    }

    /// The publisher may write a message that starts before this offset.
    pub fn room(&self) -> u64 {
        let size = (self.counted.offset / self.counted.sequence.max(1)) as f64;
        let bytes = self.bytes.iter().map(|it| it.per_second * LEAD);
        let messages = self.messages.iter().map(|it| (it.per_second * LEAD).floor() * size);
        let lead = bytes.chain(messages).fold(u32::MAX.into(), f64::min) as u64;
        self.allowed + lead.max(self.ready_at().is_none().into())
    }
}
