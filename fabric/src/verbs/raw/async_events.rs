//! Device events. All ids of a process share one context for each device, and each event goes to
//! one reader, so whoever reads an event passes it to every broker on that context.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};

use sys::ibv_event_type as Type;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::{sys, watch};

#[derive(Clone, Copy, Debug)]
pub enum AsyncEvent {
    QueuePairError {
        number: u32,
    },
    /// With the address of the completion or receive queue.
    QueueError(usize),
    DeviceFatal,
    PortDown(u8),
    PortActive(u8),
    GidChange(u8),
    LidChange(u8),
}

/// By the address of the context.
static LISTENERS: Mutex<Vec<(usize, mpsc::UnboundedSender<AsyncEvent>)>> = Mutex::new(Vec::new());

pub struct AsyncEvents {
    context: *mut sys::ibv_context,
    readable: AsyncFd<OwnedFd>,
    inbox: RefCell<mpsc::UnboundedReceiver<AsyncEvent>>,
}

impl AsyncEvents {
    /// # Safety
    /// The context outlives the result.
    pub(super) unsafe fn watch(context: *mut sys::ibv_context) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let readable = unsafe { watch((*context).async_fd) }?;
        let (sender, inbox) = mpsc::unbounded_channel();
        let events = Self { context, readable, inbox: inbox.into() };
        // What is waiting happened before our resources existed.
        events.distribute();
        let mut listeners = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
        listeners.retain(|(_, sender)| !sender.is_closed());
        listeners.push((context.addr(), sender));
        Ok(events)
    }

    pub fn poll(&self, cx: &mut Context<'_>) -> Poll<AsyncEvent> {
        while let Poll::Ready(Ok(mut readable)) = self.readable.poll_read_ready(cx) {
            self.distribute();
            // A removed device's descriptor stays ready for ever.
            if readable.ready().is_read_closed() {
                break;
            }
            readable.clear_ready();
        }
        match self.inbox.borrow_mut().poll_recv(cx) {
            Poll::Ready(Some(event)) => Poll::Ready(event),
            _ => Poll::Pending,
        }
    }

    fn distribute(&self) {
        let each = |number, element: &Element| {
            // SAFETY: the event is not yet acknowledged.
            let Some(event) = (unsafe { decode(number, element) }) else { return };
            let listeners = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
            for (_, sender) in listeners.iter().filter(|(of, _)| *of == self.context.addr()) {
                // A closed one belongs to a broker that has let the device go.
                let _ = sender.send(event);
            }
        };
        // SAFETY: the context is live, and its descriptor does not block.
        unsafe { take_events(self.context, each) };
    }
}

/// What an event names.
pub(super) type Element = sys::ibv_async_event_element_t;

/// Shows each waiting event, and then acknowledges it. Its type comes as a number, since the
/// library may know more than the Rust enum.
///
/// # Safety
/// The context is live, and its descriptor does not block.
pub(super) unsafe fn take_events(context: *mut sys::ibv_context, each: impl Fn(u32, &Element)) {
    let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
    let event = event.as_mut_ptr();
    // SAFETY: the caller's promise, and the event is read only once it is fetched.
    unsafe {
        while sys::ibv_get_async_event(context, event) == 0 {
            each(*(&raw const (*event).event_type).cast(), &(*event).element);
            sys::ibv_ack_async_event(event);
        }
    }
}

/// # Safety
/// The event is fetched and not yet acknowledged, which keeps what it names alive.
unsafe fn decode(number: u32, element: &Element) -> Option<AsyncEvent> {
    let is = |known: &[Type]| known.iter().any(|&kind| kind as u32 == number);
    // SAFETY: both fields are plain data; the type says which has meaning.
    let (queue_pair, port) = unsafe { (element.qp, element.port_num as u8) };
    if is(&[Type::IBV_EVENT_QP_FATAL, Type::IBV_EVENT_QP_REQ_ERR, Type::IBV_EVENT_QP_ACCESS_ERR]) {
        // SAFETY: these events name a QP.
        Some(AsyncEvent::QueuePairError { number: unsafe { (*queue_pair).qp_num } })
    } else if is(&[Type::IBV_EVENT_CQ_ERR, Type::IBV_EVENT_SRQ_ERR]) {
        Some(AsyncEvent::QueueError(queue_pair.addr()))
    } else if is(&[Type::IBV_EVENT_DEVICE_FATAL]) {
        Some(AsyncEvent::DeviceFatal)
    } else if is(&[Type::IBV_EVENT_PORT_ERR]) {
        Some(AsyncEvent::PortDown(port))
    } else if is(&[Type::IBV_EVENT_LID_CHANGE]) {
        Some(AsyncEvent::LidChange(port))
    } else if is(&[Type::IBV_EVENT_PORT_ACTIVE]) {
        Some(AsyncEvent::PortActive(port))
    } else {
        is(&[Type::IBV_EVENT_GID_CHANGE]).then_some(AsyncEvent::GidChange(port))
    }
}
