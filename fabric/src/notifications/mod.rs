//! What happens to the fabric, for any number of listeners in a process. Each source has a thread
//! for as long as somebody listens to it.

mod administrator;
mod filter;
pub(crate) mod host;
mod notification;
#[doc(hidden)]
pub mod trap;
#[allow(unsafe_code)]
#[doc(hidden)]
pub mod umad;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use async_broadcast::{Receiver, RecvError, Sender};
use fabricast_wire::Name;
pub use filter::Filter;
use futures_lite::{Stream, future};
pub use notification::{CmEvent, DeviceEvent, Kind, Notification, PortEvent, RouteChange};
pub use trap::Trap;

const KEPT: usize = 1024;
/// For a source to start, or to take registrations back.
const PATIENCE: Duration = Duration::from_secs(2);

static BOARD: Mutex<Board> = Mutex::new(Board {
    listeners: BTreeMap::new(),
    made: 0,
    sources: BTreeMap::new(),
    asked: BTreeSet::new(),
    registered: BTreeSet::new(),
    errors: BTreeMap::new(),
});
static CHANGED: Condvar = Condvar::new();

struct Board {
    listeners: BTreeMap<u64, (Filter, Sender<Notification>)>,
    made: u64,
    /// Those with a thread, and whether that is watching yet.
    sources: BTreeMap<Source, bool>,
    /// Traps that the administrator may have registered, and those that it has said it has.
    asked: BTreeSet<u16>,
    registered: BTreeSet<u16>,
    /// Why a kind does not come now.
    errors: BTreeMap<Kind, Name>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Interfaces,
    Devices,
    Administrator,
}

impl Source {
    fn kinds(self) -> &'static [Kind] {
        match self {
            Self::Interfaces => &[Kind::Route],
            Self::Devices => &[Kind::Port, Kind::Device],
            Self::Administrator => &[Kind::Trap],
        }
    }

    /// Tells listeners, unless they know already. `None` is for when it works again.
    fn set_error(self, reason: Option<String>) {
        let (mut board, reason) = (board(), reason.map(|it| Name::lossy(&it)));
        for &of in self.kinds() {
            if let Some(reason) = reason.clone().filter(|it| board.errors.get(&of) != Some(it)) {
                board.tell(&Notification::Error { of, reason });
            }
            board.errors.remove(&of);
            board.errors.extend(reason.clone().map(|reason| (of, reason)));
        }
    }

    /// Its thread asks between two rounds, and must end at once if it is told no.
    fn goes_on(self) -> bool {
        let mut board = board();
        let is_wanted = board.wants(self);
        if !is_wanted {
            board.sources.remove(&self);
            board.errors.retain(|kind, _| !self.kinds().contains(kind));
        } else if board.sources.insert(self, true) == Some(false) {
            CHANGED.notify_all();
        }
        is_wanted
    }
}

fn board() -> MutexGuard<'static, Board> {
    BOARD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Board {
    fn active(&self) -> impl Iterator<Item = &Filter> {
        self.listeners.values().map(|it| &it.0).filter(|it| !it.is_passive)
    }

    fn wants(&self, source: Source) -> bool {
        let has_debts = source == Source::Administrator && !self.asked.is_empty();
        has_debts
            || self.active().any(|filter| source.kinds().iter().any(|&kind| filter.wants(kind)))
    }

    /// A trap has as many references as listeners that name it.
    fn wanted_traps(&self) -> BTreeSet<u16> {
        self.active().flat_map(Filter::numbers).collect()
    }

    fn tell(&self, notification: &Notification) {
        for (_, sender) in self.listeners.values().filter(|it| it.0.passes(notification)) {
            // A full queue drops its oldest, and counts it.
            let _ = sender.try_broadcast(notification.clone());
        }
    }
}

/// Tells the listeners in this process.
#[doc(hidden)]
pub fn announce(notification: Notification) {
    board().tell(&notification);
}

/// Starts listening. It needs no broker, and never fails: what cannot be had comes as
/// [`Notification::Error`], and is tried again.
pub fn subscribe(filter: Filter) -> Notifications {
    let (mut sender, receiver) = async_broadcast::broadcast(KEPT);
    sender.set_overflow(true);
    let mut board = board();
    let registered = board.registered.iter().map(|&trap| Notification::Registered { trap });
    let errors =
        board.errors.iter().map(|(&of, reason)| Notification::Error { of, reason: reason.clone() });
    for known in registered.chain(errors).filter(|it| filter.passes(it)) {
        let _ = sender.try_broadcast(known);
    }
    board.made += 1;
    let number = board.made;
    board.listeners.insert(number, (filter, sender));
    for (source, watch) in [
        (Source::Interfaces, host::watch_interfaces as fn()),
        (Source::Devices, host::watch_devices),
        (Source::Administrator, administrator::watch),
    ] {
        if board.wants(source) && !board.sources.contains_key(&source) {
            match std::thread::Builder::new().name("fabricast-watch".into()).spawn(watch) {
                Ok(_) => drop(board.sources.insert(source, false)),
                Err(error) => board.tell(&Notification::Error {
                    of: source.kinds()[0],
                    reason: Name::lossy(&error.to_string()),
                }),
            }
        }
    }
    drop(CHANGED.wait_timeout_while(board, PATIENCE, |it| {
        it.sources.values().any(|is_watching| !is_watching)
    }));
    Notifications { receiver, number }
}

/// One listener. It is a [`Stream`] that never ends.
///
/// One that falls 1,024 behind gets [`Notification::Missed`] in place of the oldest. Dropping the
/// last that wants a trap takes the registration back, and waits up to two seconds for that.
#[derive(Debug)]
pub struct Notifications {
    receiver: Receiver<Notification>,
    number: u64,
}

impl Notifications {
    pub async fn recv(&mut self) -> Notification {
        future::poll_fn(|cx| self.poll_recv(cx)).await
    }

    pub fn try_recv(&mut self) -> Option<Notification> {
        future::block_on(future::poll_once(self.recv()))
    }

    pub fn recv_blocking(&mut self) -> Notification {
        future::block_on(self.recv())
    }

    pub(crate) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Notification> {
        match Pin::new(&mut self.receiver).poll_recv(cx) {
            Poll::Ready(Some(Ok(notification))) => Poll::Ready(notification),
            Poll::Ready(Some(Err(RecvError::Overflowed(count)))) => {
                Poll::Ready(Notification::Missed { count })
            }
            // The sender lives as long as this does.
            _ => Poll::Pending,
        }
    }
}

impl Stream for Notifications {
    type Item = Notification;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notification>> {
        self.poll_recv(cx).map(Some)
    }
}

impl Drop for Notifications {
    fn drop(&mut self) {
        let mut board = board();
        board.listeners.remove(&self.number);
        // A registration belongs to the port, and would outlive the process.
        drop(
            CHANGED
                .wait_timeout_while(board, PATIENCE, |it| !it.asked.is_subset(&it.wanted_traps())),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listen(mut filter: Filter) -> Notifications {
        filter.is_passive = true;
        subscribe(filter)
    }

    fn trap(number: u16, last: u16) -> Notification {
        Notification::Trap(Trap::about(number, [0xfe80, 0, 0, 0, 0, 0, 0, last].into()).unwrap())
    }

    #[test]
    fn a_slow_listener_is_told_how_many_it_missed_and_holds_nobody_back() {
        let gid = "fe80::1".parse().unwrap();
        let [mut slow, mut other] =
            [64, 65].map(|number| listen(Filter::new().traps([number]).gid(gid)));
        (0..KEPT + 7).for_each(|_| announce(trap(64, 1)));
        [trap(65, 2), trap(65, 1)].into_iter().for_each(announce);
        assert_eq!(slow.try_recv(), Some(Notification::Missed { count: 7 }));
        assert_eq!(
            std::iter::from_fn(|| slow.try_recv()).filter(|it| *it == trap(64, 1)).count(),
            KEPT
        );
        assert_eq!((other.try_recv(), other.try_recv()), (Some(trap(65, 1)), None));
    }

    #[test]
    fn a_filter_on_traps_passes_other_kinds_only_by_name() {
        let added = Notification::Device { device: Name::lossy("a"), event: DeviceEvent::Added };
        let of_traps = Filter::new().lids(1..=9);
        assert!(
            Filter::new().passes(&added)
                && !of_traps.passes(&added)
                && !of_traps.passes(&trap(64, 3))
        );
        assert!(of_traps.kinds([Kind::Device]).passes(&added));
        assert_eq!(Filter::new().kinds([Kind::Cm]).numbers().count(), 0);
    }
}
