//! The programs that run on simulated hosts.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use fabricast::testing::Host;
use fabricast::{
    Broker, History, PublishError, Publisher, PublisherOptions, RecvError, Subscriber,
    SubscriberOptions,
};
use fastrand::Rng;

use super::ledger::{
    Ledger, PublisherRecord, QUEUES, Role, SubscriberRecord, Wish, key, message, topic_name,
};

/// Between the rounds that show whether the cluster has converged.
pub const ROUND: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Starting,
    Faulty,
    Converging,
    Closing,
}

#[derive(Default)]
pub struct Stage {
    pub ledger: RefCell<Ledger>,
    pub phase: Cell<Phase>,
    /// Whether programs use anything but plain topics.
    pub uses_options: bool,
    pub has_killed: Cell<bool>,
    /// The hosts of the responders, and of the requesters whose last request failed.
    pub responders: RefCell<Vec<usize>>,
    pub unanswered: RefCell<Vec<usize>>,
}

pub struct Program {
    pub number: usize,
    pub host: Host,
    pub stage: Rc<Stage>,
    pub random: Rng,
    /// About how long the faults go on.
    pub span: Duration,
}

impl Program {
    fn some_of(&mut self, time: Duration) -> Duration {
        time.mul_f32(self.random.f32().powi(3))
    }

    /// For an option.
    pub fn one_in(&mut self, count: u8) -> bool {
        self.stage.uses_options && self.random.u8(..count) == 0
    }

    /// Says what it started.
    pub fn start_publisher(mut self, broker: &Broker, host: usize, topic: usize) -> String {
        let histories = [
            History::Messages(self.random.u64(..400)),
            History::Bytes(self.random.usize(..3_000_000)),
            History::LastPerKey,
        ];
        let history = self.random.choice(histories).filter(|_| self.one_in(2));
        let has_keys = history == Some(History::LastPerKey) || self.one_in(4);
        let max_hold = self.one_in(5).then(|| self.some_of(self.span));
        let mut options =
            history.into_iter().fold(PublisherOptions::new(), PublisherOptions::history);
        options = max_hold.into_iter().fold(options, PublisherOptions::max_hold);
        if self.one_in(6) {
            options = options.bytes_per_second(self.random.u64(20_000_000..1_000_000_000));
        }
        if self.one_in(6) {
            options = options.messages_per_second(f64::from(self.random.u32(20_000..200_000)));
        }
        let (node, limits_holds) = (broker.name().to_string(), max_hold.is_some());
        let news = format!("publisher {} of {topic} on {node}, {options:?}", self.number);
        let record = PublisherRecord {
            host,
            node,
            topic,
            history,
            has_keys,
            limits_holds,
            ..Default::default()
        };
        self.stage.ledger.borrow_mut().publishers.push(record);
        self.host
            .clone()
            .spawn(self.publish(broker.publisher_with(&topic_name(topic), options).unwrap()));
        news
    }

    /// Says what it started.
    pub fn start_subscriber(mut self, broker: &Broker, host: usize, topic: usize) -> String {
        let roles = [
            Role::Skipping,
            Role::Skipping,
            Role::Tap,
            Role::Queue(0),
            Role::Queue(0),
            Role::Queue(QUEUES - 1),
        ];
        let role = self.random.choice(roles).filter(|_| self.one_in(2)).unwrap_or_default();
        let history = matches!(role, Role::Lossless | Role::Skipping) && self.one_in(2);
        let wish = Wish { topic: Some(topic).filter(|_| !self.one_in(4)), role, history };
        let pattern = wish.topic.map_or(["topic.*", "topic.>"][topic % 2].into(), topic_name);
        let options =
            if history { SubscriberOptions::new().history() } else { SubscriberOptions::new() };
        let subscriber = match role {
            Role::Lossless => broker.subscribe_with(&pattern, options),
            Role::Skipping => broker.subscribe_with(&pattern, options.skipping()),
            Role::Tap => broker.tap(&pattern),
            Role::Queue(queue) => broker.subscribe_with(&pattern, options.queue(queue.to_string())),
        };
        let node = broker.name().to_string();
        let news = format!("subscriber {} on {node}, {wish:?}", self.number);
        self.stage.ledger.borrow_mut().subscribers.push(SubscriberRecord {
            host,
            node,
            wish,
            ..Default::default()
        });
        self.host.clone().spawn(self.subscribe(subscriber.unwrap()));
        news
    }

    async fn publish(mut self, mut publisher: Publisher<[u8]>) {
        let largest =
            *self.random.choice(&[64, 64, 1000, 5000, 40_000, 300_000, 1_500_000]).unwrap();
        let longest_burst = (200_000 / largest).clamp(1, 300);
        let closes_early = self.random.u8(..5) == 0;
        loop {
            self.stage.ledger.borrow_mut().publishers[self.number].audience = publisher.audience();
            let pause = match self.stage.phase.get() {
                Phase::Starting => Duration::from_millis(5),
                Phase::Faulty if closes_early && self.random.u8(..10) == 0 => break,
                Phase::Faulty => {
                    for _ in 0..self.random.usize(1..=longest_burst) {
                        let len = self.random.usize(..=largest);
                        self.send(&mut publisher, len).await;
                    }
                    if self.random.u8(..4) == 0 {
                        let flushed = publisher.flush().await;
                        self.note_flush(flushed);
                    } else if self.one_in(6) {
                        self.wait_until_consumed(&mut publisher).await;
                    }
                    self.some_of(self.span / 4) + self.span / 200
                }
                Phase::Converging => {
                    self.send(&mut publisher, 5000).await;
                    ROUND
                }
                Phase::Closing => break,
            };
            self.host.sleep(pause).await;
        }
        self.stage.ledger.borrow_mut().publishers[self.number].closing = true;
        let closed = publisher.close().await;
        self.note_flush(closed);
        self.stage.ledger.borrow_mut().publishers[self.number].closed = true;
    }

    async fn send(&self, publisher: &mut Publisher<[u8]>, len: usize) {
        let sequence = self.stage.ledger.borrow().publishers[self.number].published;
        let message = message(self.number, sequence, len);
        if self.stage.ledger.borrow().publishers[self.number].has_keys {
            publisher.publish_keyed(key(sequence), &message).await.unwrap();
        } else {
            publisher.publish(&message).await.unwrap();
        }
        self.stage.ledger.borrow_mut().publishers[self.number].published += 1;
    }

    async fn wait_until_consumed(&mut self, publisher: &mut Publisher<[u8]>) {
        let (last, timeout) = (publisher.last_sequence().unwrap(), self.some_of(self.span));
        let consumed = publisher.wait_until_consumed(last, timeout).await;
        let mut ledger = self.stage.ledger.borrow_mut();
        match consumed {
            Ok(()) => assert_eq!(
                ledger.first_short_of(self.number, last + 1),
                None,
                "publisher {}",
                self.number
            ),
            Err(PublishError::Unconsumed { nodes, .. }) => ledger.undelivered(self.number, nodes),
            Err(PublishError::Stragglers { .. }) => {}
            Err(other) => panic!("publisher {}: {other}", self.number),
        }
    }

    fn note_flush(&self, flushed: Result<(), PublishError>) {
        let mut ledger = self.stage.ledger.borrow_mut();
        match flushed {
            Ok(()) => {}
            Err(PublishError::Undelivered { nodes, .. }) => ledger.undelivered(self.number, nodes),
            Err(other) => panic!("publisher {}: {other}", self.number),
        }
        let record = &mut ledger.publishers[self.number];
        record.flushed = record.published;
    }

    async fn subscribe(mut self, mut subscriber: Subscriber<[u8]>) {
        let is_slow = self.random.u8(..4) == 0;
        let hoard = *self.random.choice(&[0, 0, 10, 1000]).unwrap();
        let leaves_after =
            if self.random.u8(..6) == 0 { self.random.usize(..500) } else { usize::MAX };
        let mut held = VecDeque::new();
        for count in 0.. {
            let received = subscriber.recv().await;
            if self.stage.phase.get() == Phase::Closing
                && matches!(received, Err(RecvError::Stopped))
            {
                break;
            }
            self.stage.ledger.borrow_mut().receive(self.number, &received);
            held.extend(received.ok().map(|sample| (sample.first_chunk::<8>().copied(), sample)));
            if let Some((start, sample)) = (held.len() > hoard).then(|| held.pop_front()).flatten()
            {
                assert_eq!(
                    start.as_ref(),
                    sample.first_chunk(),
                    "{sample:?} changed while it was held"
                );
            }
            if self.stage.phase.get() != Phase::Faulty {
                continue;
            } else if count >= leaves_after {
                break;
            } else if is_slow && self.random.u8(..50) == 0 {
                let pause = self.some_of(self.span / 2);
                self.host.sleep(pause).await;
            }
        }
        self.stage.ledger.borrow_mut().subscribers[self.number].gone = true;
    }
}
