//! A single-producer ring that grows. Flow control bounds it, so a push never waits or fails.

use rtrb::{Consumer, Producer, RingBuffer};

use super::sync::step;

enum Slot<T> {
    Item(T),
    /// The last thing in a ring that was outgrown.
    Next(Box<Consumer<Slot<T>>>),
}

pub struct Sender<T>(Producer<Slot<T>>);
pub struct Receiver<T>(Consumer<Slot<T>>);

pub fn ring<T>() -> (Sender<T>, Receiver<T>) {
    let (producer, consumer) = RingBuffer::new(4);
    (Sender(producer), Receiver(consumer))
}

impl<T> Sender<T> {
    #[inline(always)]
    pub fn push(&mut self, item: T) {
        if self.0.cached_slots() < 2 && self.0.slots() < 2 {
            self.grow();
        }
        self.push_slot(Slot::Item(item));
    }

    #[cold]
    fn grow(&mut self) {
        let (producer, consumer) = RingBuffer::new(self.0.buffer().capacity() * 4);
        self.push_slot(Slot::Next(Box::new(consumer)));
        self.0 = producer;
    }

    #[inline(always)]
    fn push_slot(&mut self, slot: Slot<T>) {
        step();
        assert!(self.0.push(slot).is_ok(), "one slot is always left free");
    }
}

impl<T> Receiver<T> {
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        step();
        match self.0.pop().ok()? {
            Slot::Item(item) => Some(item),
            Slot::Next(next) => self.move_on(*next),
        }
    }

    #[cold]
    #[inline(never)]
    fn move_on(&mut self, next: Consumer<Slot<T>>) -> Option<T> {
        self.0 = next;
        self.pop()
    }
}
