//! What the clones of a requester share. Whichever task is polled sorts the replies for all.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fabricast_actors::{Alarm, Hub, UNWAKEABLE, lock};
use fabricast_wire::{Table, Time};

use crate::{Encode, PublishError, Publisher, RecvError, RequestError, Sample, Subscriber};

/// While the broker is still looking for other nodes, a request looks for responders this often.
const DISCOVERY_CHECK: Duration = Duration::from_millis(10);

/// The tasks that wait for anything of one requester.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<Waker>>);

impl Waiters {
    pub fn add(&self, waker: &Waker) {
        let mut wakers = lock(&self.0);
        if !wakers.iter().rev().take(8).any(|each| each.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A request that has been sent.
pub struct Call {
    pub sequence: u64,
    pub deadline: Time,
    pub responders: usize,
    pub replies: usize,
}

pub struct Exchange<Q: ?Sized> {
    pub requests: Publisher<Q>,
    replies: Subscriber<[u8]>,
    /// By the sequence of each open request: its replies that another task came upon.
    pending: Table<u64, VecDeque<Sample<[u8]>>>,
    alarm: Alarm,
    /// Makes sure that there is no responder. One of this broker may be on its way.
    roll_call: Option<u32>,
}

impl<Q: Encode + ?Sized> Exchange<Q> {
    /// Sends a request, if there is a responder and room.
    pub fn poll_send(
        &mut self,
        hub: &Hub,
        request: &Q,
        deadline: Time,
        waker: &Waker,
    ) -> Poll<Result<Call, RequestError>> {
        if !waker.will_wake(UNWAKEABLE) {
            self.requests.outbox.wake_on_change(waker);
        }
        let has_room = self.requests.has_room()?;
        let (progress, topic) = (self.requests.outbox.progress(), || self.requests.topic().clone());
        let responders = progress.recipients;
        if responders > 0 || !hub.is_discovered() {
            self.roll_call = None;
        } else if progress
            .has_called(*self.roll_call.get_or_insert_with(|| self.requests.outbox.call_roll(0)))
        {
            self.roll_call = None;
            let mismatch = progress.mismatch.clone().map(|it| PublishError::Mismatch(it).into());
            return Poll::Ready(Err(
                mismatch.unwrap_or_else(|| RequestError::NoResponders { topic: topic() })
            ));
        }
        drop(progress);
        if responders > 0 && has_room {
            let sequence = self.requests.outbox.published().sequence;
            self.requests.try_publish(request)?;
            self.pending.insert(sequence, VecDeque::new());
            return Poll::Ready(Ok(Call { sequence, deadline, responders, replies: 0 }));
        }
        let check_at =
            if responders == 0 { deadline.min(hub.now() + DISCOVERY_CHECK) } else { deadline };
        if self.alarm.has_passed(hub, check_at, waker) {
            if check_at == deadline {
                return Poll::Ready(Err(RequestError::TimedOut {
                    topic: topic(),
                    replies: 0,
                    responders,
                }));
            }
            waker.wake_by_ref();
        }
        Poll::Pending
    }
}

impl<Q: ?Sized> Exchange<Q> {
    pub fn new(requests: Publisher<Q>, replies: Subscriber<[u8]>) -> Self {
        Self {
            requests,
            replies,
            pending: Table::default(),
            alarm: Alarm::default(),
            roll_call: None,
        }
    }

    /// `waker` is to wake every task of the requester.
    pub fn poll_reply(
        &mut self,
        hub: &Hub,
        call: &Call,
        waker: &Waker,
    ) -> Poll<Result<Sample<[u8]>, RequestError>> {
        if let Some(reply) = self.pending.find(call.sequence).and_then(|it| it.pop_front()) {
            return Poll::Ready(Ok(reply));
        }
        while let Poll::Ready(received) = self.replies.poll_recv(&mut Context::from_waker(waker)) {
            let reply = match received {
                Ok(reply) => reply,
                Err(RecvError::Stopped) => return Poll::Ready(Err(RecvError::Stopped.into())),
                // Nothing says which requests those were for. They time out.
                Err(_) => continue,
            };
            match reply.key().try_into().map(u64::from_le_bytes) {
                Ok(sequence) if sequence == call.sequence => return Poll::Ready(Ok(reply)),
                Ok(sequence) => self
                    .pending
                    .find(sequence)
                    .into_iter()
                    .for_each(|it| it.push_back(reply.clone())),
                Err(_) => {}
            }
        }
        if !self.alarm.has_passed(hub, call.deadline, waker) {
            return Poll::Pending;
        }
        let (topic, &Call { replies, responders, .. }) = (self.requests.topic().clone(), call);
        Poll::Ready(Err(RequestError::TimedOut { topic, replies, responders }))
    }

    pub fn forget(&mut self, call: &Call) {
        self.pending.swap_remove(&call.sequence);
    }
}
