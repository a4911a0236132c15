//! What a publisher keeps for subscribers that come late.

use std::collections::{HashMap, VecDeque};

use super::excerpt::Excerpt;
use super::log::Log;
use crate::id::Position;
use crate::record::{self, Label};
use crate::{History, Payload};

pub struct Keeper<B> {
    /// It has seen all of the stream before this.
    recorded: Position,
    kept: Kept<B>,
}

enum Kept<B> {
    Latest {
        excerpts: VecDeque<Excerpt<B>>,
        wanted: Option<u64>,
        most_bytes: u64,
    },
    /// The publisher refuses a message that would make this too large.
    PerKey(HashMap<Box<[u8]>, Excerpt<B>, foldhash::fast::RandomState>),
}

/// The history at one moment, in order. It shares the bytes.
pub struct Snapshot<B> {
    pub excerpts: VecDeque<Excerpt<B>>,
    end: Position,
}

impl<B: Payload> Keeper<B> {
    pub fn new(history: History, most_bytes: usize) -> Self {
        let latest = |wanted, bytes: usize| Kept::Latest {
            excerpts: VecDeque::new(),
            wanted,
            most_bytes: bytes as u64,
        };
        let kept = match history {
            History::Messages(count) => latest(Some(count), most_bytes),
            History::Bytes(bytes) => latest(None, bytes),
            History::LastPerKey => Kept::PerKey(HashMap::default()),
        };
        Self { recorded: Position::default(), kept }
    }

    /// Takes in what is new. It comes before the log lets anything go.
    pub fn record(&mut self, log: &Log<B>) {
        let next = &mut self.recorded;
        match &mut self.kept {
            Kept::Latest { excerpts, wanted, most_bytes } => {
                while let Some(excerpt) = Excerpt::from_log(log, *next, u64::MAX, u64::MAX) {
                    *next = excerpt.end();
                    excerpts.push_back(excerpt);
                }
                let sequence = wanted.map_or(0, |count| next.sequence.saturating_sub(count));
                let offset = next.offset.saturating_sub(*most_bytes);
                let is_old = |at: Position| at.sequence < sequence || at.offset < offset;
                while excerpts.pop_front_if(|it| is_old(it.end())).is_some() {}
                while let Some(first) = excerpts.front_mut().filter(|it| is_old(it.start)) {
                    match first.count {
                        1 => drop(excerpts.pop_front()),
                        _ => drop(first.split_front(1)),
                    }
                }
            }
            Kept::PerKey(values) => {
                while let Some((segment, index)) = log.records_at(next.offset)
                    && let Some(record) = record::messages(&segment[index..]).next()
                {
                    let (start, key) = (*next, Label::of(record).unwrap_or_default().key);
                    let offset = start.offset + record.len() as u64;
                    *next = Position { offset, sequence: start.sequence + 1 };
                    if values.get_mut(key).and_then(|it| it.overwrite(start, record)).is_none() {
                        let value = Excerpt::from_log(log, start, u64::MAX, 1);
                        values.extend(value.map(|value| (key.into(), value)));
                    }
                }
            }
        }
    }

    pub fn snapshot(&mut self, log: &Log<B>) -> Snapshot<B> {
        self.record(log);
        let end = self.recorded;
        let excerpts = match &self.kept {
            Kept::Latest { excerpts, wanted, .. } => {
                let first = excerpts.front().map_or(end, |it| it.start);
                let owed =
                    wanted.map_or(first.sequence, |count| end.sequence.saturating_sub(count));
                let too_large = (owed < first.sequence)
                    .then(|| Excerpt::missed(first.offset, owed..first.sequence));
                too_large.into_iter().chain(excerpts.iter().cloned()).collect()
            }
            Kept::PerKey(values) => {
                let mut values: Vec<_> = values.values().cloned().collect();
                values.sort_unstable_by_key(|it| it.start.sequence);
                values.into()
            }
        };
        Snapshot { excerpts, end }
    }
}

impl<B: Payload> Snapshot<B> {
    pub fn missed(end: Position) -> Self {
        let all = (end.sequence > 0).then(|| Excerpt::missed(0, 0..end.sequence));
        Self { excerpts: all.into_iter().collect(), end }
    }

    pub fn first_sequence(&self) -> u64 {
        self.excerpts.front().map_or(self.end, |it| it.start).sequence
    }

    /// Makes it end where a subscriber starts. Multicast may have moved that on since the offer,
    /// and the offer may be a second one.
    pub fn end_at(&mut self, until: Position, log: &Log<B>) {
        while self.excerpts.pop_back_if(|it| it.start.sequence >= until.sequence).is_some() {}
        if let Some(last) = self.excerpts.back_mut().filter(|it| it.end().sequence > until.sequence)
        {
            *last = last.split_front(until.sequence - last.start.sequence);
        }
        while self.end.sequence < until.sequence {
            let excerpt =
                Excerpt::from_log(log, self.end, u64::MAX, until.sequence - self.end.sequence);
            let excerpt = excerpt.unwrap_or_else(|| {
                Excerpt::missed(self.end.offset, self.end.sequence..until.sequence)
            });
            self.end = excerpt.end();
            self.excerpts.push_back(excerpt);
        }
    }
}
