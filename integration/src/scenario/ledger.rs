//! What was published and what was received, and whether that keeps the promise.

use std::collections::{BTreeMap, BTreeSet};

use fabricast::{Audience, Name, Origin, RecvError, Sample};

/// The contents of a message follow from its publisher, its sequence and its length.
pub fn message(publisher: usize, sequence: u64, len: usize) -> Vec<u8> {
    let word = ((publisher as u64) << 48 ^ sequence << 24 ^ len as u64).to_le_bytes();
    let mut message = word.repeat(len.div_ceil(8));
    message.truncate(len);
    // So that fragments cannot change places unnoticed.
    message.chunks_mut(512).zip(0..).for_each(|(chunk, index)| chunk[0] ^= index as u8);
    message
}

#[derive(Default)]
pub struct PublisherRecord {
    pub host: usize,
    pub node: String,
    pub topic: usize,
    pub published: u64,
    /// Subscribers that were matched before its first message.
    pub owes: Vec<usize>,
    /// What its flushes vouched for, and the nodes that they left out.
    pub flushed: u64,
    pub named: BTreeSet<Name>,
    pub audience: Vec<Audience>,
    pub closing: bool,
    pub closed: bool,
    pub killed: bool,
}

#[derive(Default)]
pub struct Reading {
    pub next: u64,
    pub first_gap: Option<u64>,
    /// The last thing heard is that the publisher vanished.
    pub lost: bool,
}

#[derive(Default)]
pub struct SubscriberRecord {
    pub host: usize,
    pub node: String,
    pub topic: usize,
    pub readings: BTreeMap<usize, Reading>,
    pub gone: bool,
}

#[derive(Default)]
pub struct Ledger {
    pub publishers: Vec<PublisherRecord>,
    pub subscribers: Vec<SubscriberRecord>,
    /// Whether faults last long enough for an eviction.
    pub may_evict: bool,
}

impl Ledger {
    /// A node has at most one publisher of a topic in its life.
    fn reading(&mut self, subscriber: usize, origin: &Origin, first: u64) -> (usize, &mut Reading) {
        let record = &mut self.subscribers[subscriber];
        let is_it = |it: &PublisherRecord| origin.node == &*it.node && it.topic == record.topic;
        let publisher = self.publishers.iter().position(is_it).expect("a message from nobody");
        let first = if self.publishers[publisher].owes.contains(&subscriber) { 0 } else { first };
        let new = Reading { next: first, ..Reading::default() };
        (publisher, record.readings.entry(publisher).or_insert(new))
    }

    pub fn receive(&mut self, subscriber: usize, received: &Result<Sample<[u8]>, RecvError>) {
        let may_evict = self.may_evict;
        match received {
            Ok(sample) => {
                let (publisher, reading) =
                    self.reading(subscriber, sample.origin(), sample.sequence());
                assert_eq!(
                    sample.sequence(),
                    reading.next,
                    "subscriber {subscriber}, publisher {publisher}"
                );
                assert!(
                    **sample == message(publisher, reading.next, sample.len()),
                    "{sample:?} is corrupt"
                );
                (reading.next, reading.lost) = (reading.next + 1, false);
            }
            Err(RecvError::Gap(gap)) => {
                let (_, reading) = self.reading(subscriber, &gap.origin, gap.sequences.start);
                assert!(may_evict, "subscriber {subscriber}, after a brief fault: {gap}");
                assert_eq!(gap.sequences.start, reading.next, "subscriber {subscriber}: {gap}");
                reading.first_gap.get_or_insert(reading.next);
                (reading.next, reading.lost) = (gap.sequences.end, false);
            }
            Err(RecvError::PublisherLost(lost)) => {
                let (publisher, reading) =
                    self.reading(subscriber, &lost.origin, lost.next_sequence);
                assert_eq!(lost.next_sequence, reading.next, "subscriber {subscriber}: {lost}");
                reading.lost = true;
                assert!(
                    may_evict || self.publishers[publisher].killed,
                    "after a brief fault: {lost}"
                );
            }
            Err(other) => panic!("subscriber {subscriber}: {other}"),
        }
    }

    pub fn undelivered(&mut self, publisher: usize, nodes: Vec<Name>) {
        let has_gone =
            |node: &Name| self.subscribers.iter().any(|it| it.gone && *node == &*it.node);
        assert!(
            self.may_evict || nodes.iter().all(has_gone),
            "{nodes:?} were evicted by a brief fault"
        );
        self.publishers[publisher].named.extend(nodes);
    }

    pub fn listeners(&self, topic: usize) -> impl Iterator<Item = (usize, &SubscriberRecord)> {
        self.subscribers.iter().enumerate().filter(move |(_, it)| it.topic == topic && !it.gone)
    }

    /// The first subscriber that is owed something, in words.
    pub fn first_debt(&self) -> Option<String> {
        self.publishers.iter().enumerate().find_map(|(number, publisher)| {
            self.listeners(publisher.topic).find_map(|(index, subscriber)| {
                let is_open = !publisher.closed && !publisher.killed;
                let Some(reading) = subscriber.readings.get(&number) else {
                    let owed =
                        is_open || (publisher.owes.contains(&index) && publisher.published > 0);
                    return owed
                        .then(|| format!("subscriber {index} has nothing of publisher {number}"));
                };
                let complete =
                    reading.next == publisher.published && (publisher.closing || !publisher.killed);
                let had = reading.first_gap.unwrap_or(reading.next);
                let vouched = publisher.owes.contains(&index)
                    && !publisher.named.iter().any(|node| *node == &*subscriber.node);
                if vouched && had < publisher.flushed {
                    return Some(format!(
                        "publisher {number} flushed {}; subscriber {index} has {had}",
                        publisher.flushed
                    ));
                }
                (!complete && (is_open || !reading.lost)).then(|| {
                    format!(
                        "subscriber {index} is at {} of publisher {number}'s {}",
                        reading.next, publisher.published
                    )
                })
            })
        })
    }
}
