//! Reads a UDP socket into the pool.

use std::cell::{Cell, RefCell};

use socket2::Socket;

use super::batch::{self, RECEIVE_BATCH};
use super::device::Sockets;
use super::trains::{self, LANDING, MAX_TRAIN};
use crate::memory::{Buffer, Carver};
use crate::{Backlog, Completion};

const SLOT: usize = MAX_TRAIN.next_power_of_two();

#[derive(Default)]
pub struct Inlet {
    had_some: Cell<bool>,
    buffers: RefCell<(Vec<Buffer>, Carver)>,
}

impl Inlet {
    #[inline]
    pub fn receive(
        &self,
        (sockets, socket): (&Sockets, &Socket),
        completions: &mut Vec<Completion>,
        on_chance: bool,
    ) -> Backlog {
        let (buffers, carver) = &mut *self.buffers.borrow_mut();
        let fresh = std::iter::from_fn(|| carver.cut(SLOT, || sockets.receive_block(SLOT)));
        let wanted = RECEIVE_BATCH - buffers.len();
        buffers.extend(fresh.take(wanted));
        // The first after a lull is likely to be alone, and should not wait for a look for more.
        let is_lone = !self.had_some.take() && on_chance;
        let most = if is_lone { buffers.len().min(1) } else { buffers.len() };
        let places = buffers[..most].iter_mut().map(|buffer| &mut buffer[LANDING..]);
        let Ok(lengths) = batch::receive(socket, places) else { return Backlog::None };
        self.had_some.set(true);
        let count = lengths.len();
        completions
            .extend(buffers.drain(..count).zip(lengths).map(|(it, len)| trains::unload(it, len)));
        if is_lone { Backlog::Unknown } else { (count == RECEIVE_BATCH).into() }
    }
}
