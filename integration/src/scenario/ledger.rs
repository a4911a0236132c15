//! What was published and what was received, and whether that keeps the promise.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fabricast::{Audience, History, Name, RecvError, Sample};

pub const QUEUES: usize = 2;

pub fn topic_name(number: usize) -> String {
    format!("topic.{number}")
}

/// The contents of a message follow from its publisher, its sequence and its length.
pub fn message(publisher: usize, sequence: u64, len: usize) -> Vec<u8> {
    let word = ((publisher as u64) << 48 ^ sequence << 24 ^ len as u64).to_le_bytes();
    let mut message = word.repeat(len.div_ceil(8));
    message.truncate(len);
    // So that fragments cannot change places unnoticed.
    message.chunks_mut(512).zip(0..).for_each(|(chunk, index)| chunk[0] ^= index as u8);
    message
}

/// So does its key. Some have none.
pub fn key(sequence: u64) -> Vec<u8> {
    let number = (sequence * sequence / 7 % 23) as u8;
    vec![number; usize::from(number) * 3]
}

#[derive(Default)]
pub struct PublisherRecord {
    pub host: usize,
    pub node: String,
    pub topic: usize,
    pub history: Option<History>,
    pub has_keys: bool,
    pub limits_holds: bool,
    pub published: u64,
    /// Subscribers that were matched before its first message.
    pub owes: Vec<usize>,
    /// What its flushes vouched for, and the nodes that they left out.
    pub flushed: u64,
    pub named: BTreeSet<Name>,
    pub audience: Vec<Audience>,
    /// For each queue group, the member that last got each message, or its gap.
    pub dealt: [BTreeMap<u64, usize>; QUEUES],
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
    is_live: bool,
    from_history: u64,
    /// Keys whose messages the history has passed over, so that it must hold a later one.
    owed_keys: BTreeSet<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    #[default]
    Lossless,
    Skipping,
    Tap,
    Queue(usize),
}

#[derive(Debug, Default)]
pub struct Wish {
    /// `None` for a wildcard.
    pub topic: Option<usize>,
    pub role: Role,
    pub history: bool,
}

#[derive(Default)]
pub struct SubscriberRecord {
    pub host: usize,
    pub node: String,
    pub wish: Wish,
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
    pub fn receive(&mut self, subscriber: usize, received: &Result<Sample<[u8]>, RecvError>) {
        let (origin, sequences) = match received {
            Ok(sample) => (sample.origin(), sample.sequence()..sample.sequence() + 1),
            Err(RecvError::Gap(gap)) => (&gap.origin, gap.sequences.clone()),
            Err(RecvError::PublisherLost(it)) => (&it.origin, it.next_sequence..it.next_sequence),
            Err(other) => panic!("subscriber {subscriber}: {other}"),
        };
        // A node has at most one publisher of a topic in its life.
        let is_it =
            |it: &PublisherRecord| origin.node == *it.node && origin.topic == *topic_name(it.topic);
        let number = self.publishers.iter().position(is_it).expect("a message from nobody");
        let (publisher, Wish { role, topic, .. }) =
            (&self.publishers[number], &self.subscribers[subscriber].wish);
        assert!(topic.is_none_or(|topic| topic == publisher.topic), "{received:?} is off topic");
        let may_fall_behind = matches!(role, Role::Skipping | Role::Tap) || publisher.limits_holds;
        let is_excused = match received {
            Ok(sample) => {
                let (sequence, key) =
                    (sequences.start, publisher.has_keys.then(|| key(sequences.start)));
                **sample == message(number, sequence, sample.len())
                    && sample.key() == key.unwrap_or_default()
            }
            Err(RecvError::Gap(_)) => self.may_evict || publisher.killed || may_fall_behind,
            Err(_) => self.may_evict || publisher.killed || (may_fall_behind && publisher.closing),
        };
        assert!(is_excused, "subscriber {subscriber} should not get {received:?}");
        match *role {
            Role::Queue(queue) => sequences.for_each(|sequence| {
                let earlier = self.publishers[number].dealt[queue].insert(sequence, subscriber);
                let is_twice =
                    earlier.is_some_and(|it| !self.subscribers[it].gone) && !self.may_evict;
                assert!(
                    !is_twice,
                    "subscribers {earlier:?} and {subscriber} both got {received:?}"
                );
            }),
            _ => self.read_in_order(subscriber, number, sequences, received),
        }
    }

    fn read_in_order(
        &mut self,
        subscriber: usize,
        number: usize,
        sequences: Range<u64>,
        received: &Result<Sample<[u8]>, RecvError>,
    ) {
        let (publisher, record) = (&self.publishers[number], &mut self.subscribers[subscriber]);
        let history = publisher.history.filter(|_| record.wish.history);
        let is_by_key = history == Some(History::LastPerKey);
        let next =
            if is_by_key || publisher.owes.contains(&subscriber) { 0 } else { sequences.start };
        let reading =
            record.readings.entry(number).or_insert(Reading { next, ..Reading::default() });
        let is_history = received.as_ref().map(Sample::is_history);
        let passed_over = reading.next..sequences.start;
        if is_by_key
            && !reading.is_live
            && !matches!(is_history, Ok(false))
            && !passed_over.is_empty()
        {
            reading.owed_keys.extend(passed_over.map(key));
        } else {
            assert_eq!(sequences.start, reading.next, "subscriber {subscriber}: {received:?}");
        }
        match received {
            Ok(sample) if sample.is_history() => {
                assert!(
                    history.is_some() && !reading.is_live,
                    "subscriber {subscriber}: {sample:?} is history"
                );
                reading.owed_keys.remove(sample.key());
                reading.from_history += 1;
            }
            Ok(sample)
                if !std::mem::replace(&mut reading.is_live, true)
                    && reading.first_gap.is_none() =>
            {
                let wanted = if let Some(History::Messages(count)) = history { count } else { 0 };
                let is_whole = reading.from_history >= wanted.min(sample.sequence())
                    && reading.owed_keys.is_empty();
                assert!(is_whole, "subscriber {subscriber} lacks history before {sample:?}");
            }
            Err(RecvError::Gap(_)) => _ = reading.first_gap.get_or_insert(reading.next),
            _ => {}
        }
        (reading.next, reading.lost) = (sequences.end, sequences.is_empty());
    }

    pub fn undelivered(&mut self, publisher: usize, nodes: Vec<Name>) {
        let has_gone = |node: &Name| self.subscribers.iter().any(|it| it.gone && *node == *it.node);
        assert!(
            self.may_evict || self.publishers[publisher].limits_holds || nodes.iter().all(has_gone),
            "{nodes:?} were evicted by a brief fault"
        );
        self.publishers[publisher].named.extend(nodes);
    }

    pub fn listeners(&self, topic: usize) -> impl Iterator<Item = (usize, &SubscriberRecord)> {
        let listens =
            move |it: &SubscriberRecord| it.wish.topic.is_none_or(|it| it == topic) && !it.gone;
        self.subscribers.iter().enumerate().filter(move |(_, it)| listens(it))
    }

    /// The first subscriber that the publisher vouches for, and that has not had all before `end`.
    pub fn first_short_of(&self, number: usize, end: u64) -> Option<usize> {
        let publisher = &self.publishers[number];
        let mut owed =
            self.listeners(publisher.topic).filter(|(index, _)| publisher.owes.contains(index));
        let short = owed.find(|(_, subscriber)| match subscriber.wish.role {
            Role::Lossless => {
                let had = subscriber
                    .readings
                    .get(&number)
                    .map_or(0, |it| it.first_gap.unwrap_or(it.next));
                had < end && !publisher.named.iter().any(|node| *node == *subscriber.node)
            }
            Role::Queue(queue) => {
                publisher.named.is_empty()
                    && (publisher.dealt[queue].range(..end).count() as u64) < end
            }
            Role::Skipping | Role::Tap => false,
        });
        short.map(|(index, _)| index)
    }

    /// The first subscriber that is owed something, in words.
    pub fn first_debt(&self) -> Option<String> {
        self.publishers.iter().enumerate().find_map(|(number, publisher)| {
            if let Some(index) = self.first_short_of(number, publisher.flushed) {
                return Some(format!(
                    "publisher {number} flushed {}, which subscriber {index} lacks",
                    publisher.flushed
                ));
            }
            let is_open = !publisher.closed && !publisher.killed;
            self.listeners(publisher.topic).find_map(|(index, subscriber)| {
                let is_owed = publisher.owes.contains(&index) && publisher.published > 0;
                let is_in_debt = match (subscriber.wish.role, subscriber.readings.get(&number)) {
                    (Role::Queue(queue), _) => {
                        let (dealt, published) = (&publisher.dealt[queue], publisher.published);
                        let owes_all = is_owed
                            && !self.may_evict
                            && !publisher.limits_holds
                            && !publisher.killed;
                        (owes_all && dealt.len() as u64 != published)
                            || (is_open && !dealt.contains_key(&published.saturating_sub(1)))
                    }
                    (_, None) => is_open || is_owed,
                    (_, Some(reading)) => {
                        let complete = reading.next == publisher.published
                            && (publisher.closing || !publisher.killed);
                        !complete && (is_open || !reading.lost)
                    }
                };
                let at = subscriber.readings.get(&number).map(|it| it.next);
                is_in_debt.then(|| {
                    format!(
                        "subscriber {index} is at {at:?} of publisher {number}'s {}",
                        publisher.published
                    )
                })
            })
        })
    }
}
