//! A single-producer ring that grows. Flow control bounds it, so a push never waits or fails.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use rtrb::{Consumer, Producer, PushError, RingBuffer};

use super::lock;
use super::sync::{AtomicBool, step};

/// Where the ring that follows an outgrown one is left.
struct Sequel<T> {
    is_there: AtomicBool,
    receiver: Mutex<Option<Box<Receiver<T>>>>,
}

pub struct Sender<T>(Producer<T>, Arc<Sequel<T>>);
pub struct Receiver<T>(Consumer<T>, Arc<Sequel<T>>);

pub fn ring<T>() -> (Sender<T>, Receiver<T>) {
    with_capacity(2)
}

fn with_capacity<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let (producer, consumer) = RingBuffer::new(capacity);
    let sequel = Arc::new(Sequel { is_there: false.into(), receiver: None.into() });
    (Sender(producer, sequel.clone()), Receiver(consumer, sequel))
}

impl<T> Sender<T> {
    #[inline(always)]
    pub fn push(&mut self, item: T) {
        step();
        if let Err(PushError::Full(item)) = self.0.push(item) {
            self.grow(item);
        }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, item: T) {
        let (mut sender, receiver) = with_capacity(self.0.buffer().capacity() * 4);
        sender.push(item);
        *lock(&self.1.receiver) = Some(receiver.into());
        self.1.is_there.store(true, Ordering::Release);
        *self = sender;
    }
}

impl<T> Receiver<T> {
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        step();
        if self.0.is_empty() && self.1.is_there.load(Ordering::Acquire) {
            self.move_on();
        }
        self.0.pop().ok()
    }

    #[cold]
    #[inline(never)]
    fn move_on(&mut self) {
        // It may have been filled since the last look.
        let next = self.0.is_empty().then(|| lock(&self.1.receiver).take()).flatten();
        if let Some(next) = next {
            *self = *next;
        }
    }
}
