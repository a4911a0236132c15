use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use async_broadcast::{Receiver, RecvError, TryRecvError};
use futures_core::Stream;

use crate::{Event, block_for};

/// A broker's events. It is a [`Stream`], which ends when the broker stops.
///
/// A reader that falls 1,024 events behind gets [`Event::Missed`] in place of the oldest.
#[derive(Debug)]
pub struct Events(pub(crate) Receiver<Event>);

impl Events {
    /// The next event, or `None` once the broker has stopped.
    pub async fn recv(&mut self) -> Option<Event> {
        futures_lite::StreamExt::next(self).await
    }

    /// The next event, if there is one already.
    pub fn try_recv(&mut self) -> Option<Event> {
        match self.0.try_recv() {
            Err(TryRecvError::Overflowed(count)) => Some(Event::Missed(count)),
            received => received.ok(),
        }
    }

    /// Like [`recv`](Self::recv), for a thread other than the broker's.
    pub fn recv_blocking(&mut self) -> Option<Event> {
        block_for(Duration::MAX, self.recv()).flatten()
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        Pin::new(&mut self.0).poll_recv(cx).map(|received| match received? {
            Err(RecvError::Overflowed(count)) => Some(Event::Missed(count)),
            received => received.ok(),
        })
    }
}
