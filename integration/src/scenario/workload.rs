//! The programs that run on simulated hosts.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use fabricast::testing::Host;
use fabricast::{PublishError, Publisher, RecvError, Subscriber};
use fastrand::Rng;

use super::ledger::{Ledger, message};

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

    pub async fn publish(mut self, mut publisher: Publisher<[u8]>) {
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
        publisher.publish(&message(self.number, sequence, len)).await.unwrap();
        self.stage.ledger.borrow_mut().publishers[self.number].published += 1;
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

    pub async fn subscribe(mut self, mut subscriber: Subscriber<[u8]>) {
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
