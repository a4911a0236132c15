//! Which socket, if any, is so busy that it is read without asking epoll first. That saves a
//! system call between a packet's arrival and its delivery.

use std::cell::Cell;

use rustix::event::epoll;

use crate::Token;

/// A socket becomes the favourite when it alone was ready this often in a row.
const STREAK: u32 = 4;
const DIRECT_READS: u32 = 15;
/// After this many, it leaves the set: the kernel spends time on each packet that epoll waits for.
const CATCHES_TO_LEAVE: u32 = 64;

#[derive(Default)]
pub struct Favourite {
    token: Cell<Option<Token>>,
    streak: Cell<u32>,
    /// Until epoll is asked again.
    reads_left: Cell<u32>,
    /// Direct reads that found something, since the streak began or the thread slept.
    catches: Cell<u32>,
}

impl Favourite {
    /// False if there is no favourite now.
    pub fn observe(&self, ready: &[epoll::Event]) -> bool {
        let alone = match ready {
            [] => None,
            [one] if { one.flags } == epoll::EventFlags::IN => Some(Some(Token(one.data.u64()))),
            _ => Some(None),
        };
        if let Some(token) = alone {
            let is_same = self.token.replace(token) == token && token.is_some();
            self.streak.update(|streak| if is_same { STREAK.min(streak + 1) } else { 0 });
        }
        let is_chosen = self.streak.get() == STREAK;
        if is_chosen {
            self.reads_left.set(DIRECT_READS)
        } else {
            self.pause()
        }
        is_chosen
    }

    pub fn take_turn(&self) -> Option<Token> {
        self.reads_left.set(self.reads_left.get().checked_sub(1)?);
        self.token.get()
    }

    /// A direct read found something. True when it is time to leave the set.
    pub fn caught(&self) -> bool {
        self.catches.update(|catches| (catches + 1) % CATCHES_TO_LEAVE);
        self.catches.get() == 0
    }

    /// The next poll asks epoll.
    pub fn pause(&self) {
        self.reads_left.set(0);
        self.catches.set(0);
    }
}
