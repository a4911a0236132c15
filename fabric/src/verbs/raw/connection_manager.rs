//! The event channel and its ids.

use std::cell::RefCell;
use std::ffi::c_void;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use rustc_hash::FxHashMap;
use socket2::SockAddr;
use sys::rdma_cm_event_type::*;
use tokio::io::unix::AsyncFd;

use super::id_fields::{addresses_of, describe};
use super::{Owned, checked, sys, watch};
use crate::ids::{IdEntry, IdState, IdTable};
use crate::notifications::{self, Notification};
use crate::os::Plain;
use crate::{Fault, Membership, Token};

const RESOLVE_TIMEOUT_MS: i32 = 2000;
/// Soft-RoCE takes 7 to mean for ever, and would never report a dead peer.
const RETRIES: u8 = 6;
/// For ever: a peer that is slow to post receives is not a broken one.
const RECEIVER_NOT_READY_RETRIES: u8 = 7;
/// 4.096 us << 15 = 134 ms for each retry.
const ACK_TIMEOUT: u8 = 15;
const OPTION_TRAFFIC_CLASS: i32 = 0;
const OPTION_ACK_TIMEOUT: i32 = 3;

struct RawChannel(NonNull<sys::rdma_event_channel>);

impl Drop for RawChannel {
    fn drop(&mut self) {
        // SAFETY: every id keeps the channel alive, so none is left.
        unsafe { sys::rdma_destroy_event_channel(self.0.as_ptr()) }
    }
}

pub struct Channel {
    readable: AsyncFd<OwnedFd>,
    raw: RawChannel,
    pub table: IdTable,
    entries: RefCell<FxHashMap<*const sys::rdma_cm_id, IdEntry>>,
}

/// How many RDMA READs an end may have outstanding, as their target and as their source.
#[derive(Clone, Copy)]
pub struct ReadDepth {
    pub responder: u8,
    pub initiator: u8,
}

/// Where a joined group's datagrams go.
#[derive(Clone, Copy)]
pub struct GroupRoute(pub(super) sys::rdma_ud_param);

pub enum CmEvent {
    AddressResolved,
    RouteResolved,
    ConnectRequest {
        id: CmId,
        private_data: Vec<u8>,
        depth: ReadDepth,
    },
    Established {
        private_data: Vec<u8>,
    },
    Rejected {
        private_data: Vec<u8>,
    },
    Joined {
        group: Ipv4Addr,
        route: GroupRoute,
    },
    Fault(Fault),
    /// `TIMEWAIT_EXIT`, and whatever is newer than this code.
    Other,
}

impl Channel {
    pub fn new(table: IdTable) -> io::Result<Rc<Self>> {
        // SAFETY: the call has no preconditions.
        let raw = NonNull::new(unsafe { sys::rdma_create_event_channel() });
        let raw = RawChannel(raw.ok_or_else(io::Error::last_os_error)?);
        // SAFETY: the channel is live, and its descriptor open.
        let readable = unsafe { watch(raw.0.as_ref().fd) }?;
        Ok(Rc::new(Self { readable, raw, table, entries: RefCell::default() }))
    }

    fn with_entry(&self, id: *const sys::rdma_cm_id, change: impl FnOnce(&IdEntry)) {
        self.entries.borrow().get(&id).map(change);
    }

    /// Brings the id's row up to date. The library does not tell the state, so we follow the kernel's.
    fn note(&self, id: &sys::rdma_cm_id, state: Option<IdState>) {
        self.with_entry(id, |entry| {
            entry.update(|row| {
                describe(id, row);
                row.state = state.unwrap_or(row.state);
            })
        });
    }

    fn publish(&self, id: &sys::rdma_cm_id, raw: &sys::rdma_cm_event, group: Ipv4Addr) {
        use notifications::CmEvent::*;
        let Some(event) = notifications::CmEvent::from_repr(raw.event) else { return };
        let state = match event {
            AddrResolved | RouteError => Some(IdState::AddrResolved),
            AddrError => Some(IdState::AddrBound),
            RouteResolved => Some(IdState::RouteResolved),
            ConnectRequest => Some(IdState::Connect),
            Disconnected => Some(IdState::Disconnect),
            DeviceRemoval => Some(IdState::DeviceRemoval),
            _ => None,
        };
        self.note(id, state);
        let ([source, destination], group) =
            (addresses_of(id), matches!(event, MulticastJoin | MulticastError).then_some(group));
        notifications::announce(Notification::Cm {
            event,
            status: raw.status,
            source,
            destination,
            group,
        });
    }

    /// The next event, copied and acknowledged.
    pub fn poll(self: &Rc<Self>, cx: &mut Context<'_>) -> Poll<(Token, CmEvent)> {
        loop {
            let Ok(mut readable) = ready!(self.readable.poll_read_ready(cx)) else {
                return Poll::Pending;
            };
            let mut event = ptr::null_mut();
            // SAFETY: the channel is live, and this thread alone destroys its ids and their QPs.
            if unsafe { sys::rdma_get_cm_event(self.raw.0.as_ptr(), &mut event) } != 0 {
                readable.clear_ready();
                continue;
            }
            // SAFETY: the event is valid until it is acknowledged, which comes last.
            return Poll::Ready(unsafe {
                let copy = self.copy(&*event);
                sys::rdma_ack_cm_event(event);
                copy
            });
        }
    }

    /// # Safety
    /// `event` was just fetched from this channel.
    unsafe fn copy(self: &Rc<Self>, event: &sys::rdma_cm_event) -> (Token, CmEvent) {
        // SAFETY: both arms of the union are plain data; the event's type says which has meaning.
        let (conn, ud) = unsafe { (&event.param.conn, event.param.ud) };
        let private_data = || match conn.private_data.cast::<u8>() {
            data if data.is_null() => Vec::new(),
            data => {
                // SAFETY: a connection event owns that many bytes there.
                unsafe { std::slice::from_raw_parts(data, conn.private_data_len.into()) }.into()
            }
        };
        let group = Ipv4Addr::from_bits(ud.private_data.addr() as u32);
        let copy = match event.event {
            RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
            RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
            // SAFETY: a request comes with a new id, which is ours to destroy.
            RDMA_CM_EVENT_CONNECT_REQUEST => match unsafe { CmId::adopt(self, event.id) } {
                Ok(id) => CmEvent::ConnectRequest {
                    id,
                    private_data: private_data(),
                    depth: ReadDepth {
                        responder: conn.responder_resources,
                        initiator: conn.initiator_depth,
                    },
                },
                Err(_) => CmEvent::Other,
            },
            RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established { private_data: private_data() },
            RDMA_CM_EVENT_REJECTED => CmEvent::Rejected { private_data: private_data() },
            RDMA_CM_EVENT_MULTICAST_JOIN => CmEvent::Joined { group, route: GroupRoute(ud) },
            RDMA_CM_EVENT_MULTICAST_ERROR => CmEvent::Fault(Fault::MulticastError(group)),
            RDMA_CM_EVENT_ADDR_ERROR => CmEvent::Fault(Fault::AddressError),
            RDMA_CM_EVENT_ROUTE_ERROR => CmEvent::Fault(Fault::RouteError),
            RDMA_CM_EVENT_CONNECT_ERROR => CmEvent::Fault(Fault::ConnectError),
            RDMA_CM_EVENT_UNREACHABLE => CmEvent::Fault(Fault::Unreachable),
            RDMA_CM_EVENT_DISCONNECTED => CmEvent::Fault(Fault::Disconnected),
            RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::Fault(Fault::DeviceRemoval),
            RDMA_CM_EVENT_ADDR_CHANGE => CmEvent::Fault(Fault::AddressChange),
            _ => CmEvent::Other,
        };
        // SAFETY: an id outlives its unacknowledged events. A new one has its listener's context.
        let id = unsafe { &*event.id };
        self.publish(id, event, group);
        (Token(id.context.addr() as u64), copy)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum PortSpace {
    Reliable,
    Datagram,
}

pub struct CmId {
    raw: Owned<sys::rdma_cm_id>,
    channel: Rc<Channel>,
}

fn as_context(number: u64) -> *mut c_void {
    ptr::without_provenance_mut(number as usize)
}

fn as_raw(address: &SockAddr) -> *mut libc::sockaddr {
    address.as_ptr().cast_mut().cast()
}

fn parameters(private_data: &[u8], depth: ReadDepth) -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        responder_resources: depth.responder,
        initiator_depth: depth.initiator,
        retry_count: RETRIES,
        rnr_retry_count: RECEIVER_NOT_READY_RETRIES,
        ..Plain::zeroed()
    }
}

impl CmId {
    pub fn new(channel: &Rc<Channel>, token: Token, space: PortSpace) -> io::Result<Self> {
        let space = match space {
            PortSpace::Reliable => sys::rdma_port_space::RDMA_PS_TCP,
            PortSpace::Datagram => sys::rdma_port_space::RDMA_PS_UDP,
        };
        let mut id = ptr::null_mut();
        // SAFETY: the channel is live, and the new id is ours.
        unsafe {
            checked(sys::rdma_create_id(
                channel.raw.0.as_ptr(),
                &mut id,
                as_context(token.0),
                space,
            ))?;
            Self::adopt(channel, id)
        }
    }

    /// # Safety
    /// `id` is on `channel`, and has no other owner.
    unsafe fn adopt(channel: &Rc<Channel>, id: *mut sys::rdma_cm_id) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let raw = unsafe { Owned::new(id, sys::rdma_destroy_id) }?;
        let id = Self { raw, channel: channel.clone() };
        let (token, space) = (Token(id.fields().context.addr() as u64), id.fields().ps.into());
        channel
            .entries
            .borrow_mut()
            .insert(id.get(), channel.table.enter(token, space, IdState::Idle));
        Ok(id)
    }

    pub(super) fn note(&self, state: Option<IdState>) {
        self.channel.note(self.fields(), state);
    }

    /// Takes the result of a call that moves the id to this state.
    fn moved_to(&self, state: IdState, result: std::ffi::c_int) -> io::Result<()> {
        checked(result).inspect(|()| self.note(Some(state)))
    }

    pub fn peers_gid(&self) -> Ipv6Addr {
        // SAFETY: any bytes are a GID.
        unsafe { self.fields().route.addr.addr.ibaddr.dgid.raw }.into()
    }

    pub(super) fn get(&self) -> *mut sys::rdma_cm_id {
        self.raw.get()
    }

    pub(super) fn fields(&self) -> &sys::rdma_cm_id {
        // SAFETY: the id is live, and callers hold this across no library call.
        unsafe { &*self.get() }
    }

    /// The size of the packets that the dialler chose, on the id of a request.
    pub fn path_mtu(&self) -> Option<usize> {
        // SAFETY: the record is null, or lives as long as the id.
        unsafe { self.fields().route.path_rec.as_ref() }.map(|path| 128 << path.mtu.clamp(1, 5))
    }

    pub fn has_device(&self) -> bool {
        !self.fields().verbs.is_null()
    }

    pub fn port(&self) -> u16 {
        addresses_of(self.fields())[0].map_or(0, |source| source.port())
    }

    pub fn set_token(&self, token: Token) {
        // SAFETY: the context is the application's field.
        unsafe { (*self.get()).context = as_context(token.0) };
        self.channel.with_entry(self.get(), |entry| entry.set_token(token));
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        // SAFETY: the id is live, and the address outlives the call.
        self.moved_to(IdState::AddrBound, unsafe {
            sys::rdma_bind_addr(self.get(), as_raw(&address.into()))
        })
    }

    pub fn listen(&self, backlog: i32) -> io::Result<()> {
        // SAFETY: the id is live.
        self.moved_to(IdState::Listen, unsafe { sys::rdma_listen(self.get(), backlog) })
    }

    pub fn resolve_address(&self, from: SocketAddr, to: SocketAddr) -> io::Result<()> {
        let (from, to) = (from.into(), to.into());
        // SAFETY: the id is live, and the addresses outlive the call.
        self.moved_to(IdState::AddrQuery, unsafe {
            sys::rdma_resolve_addr(self.get(), as_raw(&from), as_raw(&to), RESOLVE_TIMEOUT_MS)
        })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        self.shorten_ack_timeout();
        // SAFETY: the id is live.
        self.moved_to(IdState::RouteQuery, unsafe {
            sys::rdma_resolve_route(self.get(), RESOLVE_TIMEOUT_MS)
        })
    }

    /// Kernels without the option keep their slower default, and heartbeats notice first.
    fn shorten_ack_timeout(&self) {
        let _ = self.set_option(OPTION_ACK_TIMEOUT, ACK_TIMEOUT);
    }

    /// On InfiniBand it is the class of service that the manager's policy gives a service level.
    pub fn set_traffic_class(&self, class: u8) -> io::Result<()> {
        self.set_option(OPTION_TRAFFIC_CLASS, class)
    }

    fn set_option(&self, name: i32, mut value: u8) -> io::Result<()> {
        // SAFETY: the id is live, and the option is one byte.
        checked(unsafe { sys::rdma_set_option(self.get(), 0, name, (&raw mut value).cast(), 1) })
    }

    pub fn connect(&self, private_data: &[u8], depth: ReadDepth) -> io::Result<()> {
        // SAFETY: the id is live, and the private data outlives the call.
        self.moved_to(IdState::Connect, unsafe {
            sys::rdma_connect(self.get(), &mut parameters(private_data, depth))
        })
    }

    pub fn accept(&self, private_data: &[u8], depth: ReadDepth) -> io::Result<()> {
        self.shorten_ack_timeout();
        // SAFETY: the id is live, and the private data outlives the call.
        checked(unsafe { sys::rdma_accept(self.get(), &mut parameters(private_data, depth)) })
    }

    pub fn reject(&self, private_data: &[u8]) -> io::Result<()> {
        let (data, len) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: the id is live, and the private data outlives the call.
        checked(unsafe { sys::rdma_reject(self.get(), data, len) })
    }

    /// Also moves the QP to the error state, which flushes it.
    pub fn disconnect(&self) -> io::Result<()> {
        // SAFETY: the id is live.
        checked(unsafe { sys::rdma_disconnect(self.get()) })
    }

    /// The same bytes every time, padding included, which is how a leave finds its join.
    fn group_address(&self, group: Ipv4Addr) -> SockAddr {
        let local = addresses_of(self.fields())[0].map_or(group.into(), |source| source.ip());
        SocketAddr::new(crate::tuning::group_for(local, group), 0).into()
    }

    pub(super) fn join(&self, group: Ipv4Addr, membership: Membership) -> io::Result<()> {
        const ADDRESS_AND_FLAGS: u32 = 0b11;
        let address = self.group_address(group);
        let mut attributes = sys::rdma_cm_join_mc_attr_ex {
            comp_mask: ADDRESS_AND_FLAGS,
            join_flags: (membership == Membership::SendOnly).into(),
            addr: as_raw(&address),
        };
        let context = as_context(group.to_bits().into());
        // SAFETY: the id is live, and the attributes outlive the call.
        checked(unsafe { sys::rdma_join_multicast_ex(self.get(), &mut attributes, context) })?;
        self.channel.with_entry(self.get(), |entry| entry.update(|row| row.groups.push(group)));
        Ok(())
    }

    pub(super) fn leave(&self, group: Ipv4Addr) -> io::Result<()> {
        self.channel.with_entry(self.get(), |entry| {
            entry.update(|row| row.groups.retain(|it| *it != group))
        });
        // SAFETY: the id is live. No event is unacknowledged, so this cannot deadlock.
        checked(unsafe {
            sys::rdma_leave_multicast(self.get(), as_raw(&self.group_address(group)))
        })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        self.channel.entries.borrow_mut().remove(&self.get().cast_const());
    }
}
