//! A protection domain, with all that the QPs of one device share.

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::net::Ipv6Addr;
use std::ptr;
use std::rc::Rc;

use fabricast_wire::Name;

use super::anchor::Anchor;
use super::async_events::AsyncEvents;
use super::completion_queue::CompletionQueue;
use super::connection_manager::{CmId, GroupRoute, ReadDepth};
use super::receives::SharedReceives;
use super::{Owned, checked, sys};
use crate::error::Doing;
use crate::memory::{Bytes, Pool};
use crate::os::Plain;
use crate::sizes::Sizes;
use crate::{Error, RemoteBytes, Result, Tuning};

/// Own addresses stand near the front of a GID table that may have thousands of entries.
const GIDS_SEARCHED: c_int = 64;
/// `IBV_LINK_LAYER_ETHERNET`, which the bindings name differently.
const ETHERNET: u8 = 2;

/// Fields are dropped in this order.
pub struct Domain {
    pub sizes: Sizes,
    pub read_depth: ReadDepth,
    pub link_receives: SharedReceives,
    pub completions: CompletionQueue,
    pub events: AsyncEvents,
    region: Owned<sys::ibv_mr>,
    pub(super) protection: Owned<sys::ibv_pd>,
    pub(super) pool: Pool,
    serials: Cell<u32>,
    gid_index: Option<c_int>,
    anchor: Rc<Anchor>,
}

impl Domain {
    pub fn open(anchor: Rc<Anchor>, pool: &Pool, wanted: Sizes) -> Result<Rc<Self>> {
        let context = anchor.fields().verbs;
        let mut device = sys::ibv_device_attr::zeroed();
        // SAFETY: the anchor holds the context open, here and below.
        checked(unsafe { sys::ibv_query_device(context, &mut device) })
            .doing("query the device")?;
        if port_of(&anchor).state != sys::ibv_port_state::IBV_PORT_ACTIVE {
            return Err(Error::PortDown);
        }
        if device.max_srq == 0 {
            return Err(Error::NoSharedReceives);
        }
        let sizes = Sizes {
            completions: wanted.completions.min(device.max_cqe as usize),
            link_receives: wanted.link_receives.min(device.max_srq_wr as usize),
            link_sends: wanted.link_sends.min(device.max_qp_wr as usize),
            datagram_receives: wanted.datagram_receives.min(device.max_qp_wr as usize),
            datagram_sends: wanted.datagram_sends.min(device.max_qp_wr as usize),
        };
        let read_depth = ReadDepth {
            responder: device.max_qp_rd_atom.min(16) as u8,
            initiator: device.max_qp_init_rd_atom.min(16) as u8,
        };
        // SAFETY: as above.
        let protection = unsafe { Owned::new(sys::ibv_alloc_pd(context), sys::ibv_dealloc_pd) }
            .doing("allocate a protection domain")?;
        let access = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the domain keeps the pool, and drops it after the region.
        let region = unsafe { register(&protection, pool.addresses().start, pool.size(), access) }?;
        // SAFETY: the domain drops these before the anchor.
        let (completions, events) = unsafe {
            (CompletionQueue::new(context, sizes.completions), AsyncEvents::watch(context))
        };
        Ok(Rc::new(Self {
            sizes,
            read_depth,
            completions: completions.locking(pool.size(), "create a completion queue")?,
            events: events.doing("watch the device's events")?,
            link_receives: SharedReceives::new(&protection, sizes.link_receives)
                .locking(pool.size(), "create a shared receive queue")?,
            region,
            protection,
            pool: pool.clone(),
            serials: 0.into(),
            gid_index: (0..GIDS_SEARCHED).find(|&index| has_own_gid_at(&anchor, index)),
            anchor,
        }))
    }

    pub fn port(&self) -> u8 {
        self.anchor.fields().port_num
    }

    pub fn infiniband_port(&self) -> Option<(Name, u32)> {
        // SAFETY: the anchor holds the context open.
        let name = unsafe { super::watched_devices::name_of((*self.anchor.fields().verbs).device) };
        (port_of(&self.anchor).link_layer != ETHERNET).then_some((name, self.port().into()))
    }

    pub fn is_device_of(&self, id: &CmId) -> bool {
        id.fields().verbs == self.anchor.fields().verbs
    }

    /// False once the GID that the QPs were built on may have moved or gone.
    pub fn gid_is_unchanged(&self) -> bool {
        self.gid_index.is_some_and(|index| has_own_gid_at(&self.anchor, index))
    }

    /// The largest datagram now. An oversize one would complete, and never leave.
    pub fn mtu(&self) -> usize {
        128 << port_of(&self.anchor).active_mtu.clamp(1, 5)
    }

    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).lkey }
    }

    /// QP numbers are reused; this tells a QP's completions from those of a dead one.
    pub(super) fn next_serial(&self) -> u32 {
        self.serials.replace(self.serials.get().wrapping_add(1))
    }

    #[inline]
    pub fn post_link_receives(&self) -> io::Result<()> {
        self.link_receives.refill(&self.pool, self.local_key())
    }
}

/// A failure leaves zeros: no state, and the smallest MTU.
fn port_of(id: &CmId) -> sys::ibv_port_attr {
    #[cfg(not(feature = "rdma-dlopen"))]
    use sys::___ibv_query_port as query_port;
    #[cfg(feature = "rdma-dlopen")]
    use sys::ibv_query_port as query_port;

    let mut port = sys::ibv_port_attr::zeroed();
    // SAFETY: the id holds the context open.
    unsafe { query_port(id.fields().verbs, id.fields().port_num, &mut port) };
    port
}

fn has_own_gid_at(id: &CmId, index: c_int) -> bool {
    let mut gid = sys::ibv_gid::zeroed();
    let (context, port) = (id.fields().verbs, id.fields().port_num);
    // SAFETY: the id holds the context open, and any bytes are a GID.
    unsafe {
        sys::ibv_query_gid(context, port, index, &mut gid) == 0
            && gid.raw == id.fields().route.addr.addr.ibaddr.sgid.raw
    }
}

/// # Safety
/// The memory outlives the result.
pub(super) unsafe fn register(
    protection: &Owned<sys::ibv_pd>,
    address: usize,
    len: usize,
    access: sys::ibv_access_flags,
) -> Result<Owned<sys::ibv_mr>> {
    let start = ptr::with_exposed_provenance_mut(address);
    // SAFETY: the caller's promise.
    unsafe {
        Owned::new(sys::ibv_reg_mr(protection.get(), start, len, access.0 as _), sys::ibv_dereg_mr)
    }
    .locking(len, "register memory")
}

/// Regions and queues all fail with ENOMEM at the limit of lockable memory.
trait Locking<T> {
    fn locking(self, needed: usize, action: &'static str) -> Result<T>;
}

impl<T> Locking<T> for io::Result<T> {
    fn locking(self, needed: usize, action: &'static str) -> Result<T> {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
        match (self, limit) {
            (Err(error), Some(limit))
                if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) =>
            {
                Err(Error::Memlock { needed: needed as u64, limit })
            }
            (other, _) => other.doing(action),
        }
    }
}

/// Bytes that peers may read, under a key of their own.
pub struct Region {
    raw: Owned<sys::ibv_mr>,
    bytes: Bytes,
    _domain: Rc<Domain>,
}

impl Region {
    pub fn new(domain: &Rc<Domain>, bytes: Bytes) -> Result<Self> {
        let access = sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        let address = bytes.as_ptr().expose_provenance();
        // SAFETY: `bytes` is kept, and dropped after the registration.
        let raw = unsafe { register(&domain.protection, address, bytes.len(), access) }?;
        Ok(Self { raw, bytes, _domain: domain.clone() })
    }

    pub fn remote(&self) -> RemoteBytes {
        // SAFETY: the registration is live.
        let key = unsafe { (*self.raw.get()).rkey };
        RemoteBytes {
            address: self.bytes.as_ptr().addr() as u64,
            len: self.bytes.len() as u32,
            key,
        }
    }
}

/// An address handle, with the rest of what a datagram needs.
pub struct GroupAddress {
    raw: Owned<sys::ibv_ah>,
    route: GroupRoute,
    _domain: Rc<Domain>,
}

impl GroupAddress {
    pub fn new(domain: &Rc<Domain>, mut route: GroupRoute, tuning: &Tuning) -> io::Result<Self> {
        let to = &mut route.0.ah_attr;
        // On RoCE the kernel fills in none of these. On InfiniBand they are the administrator's to choose.
        if port_of(&domain.anchor).link_layer == ETHERNET {
            (to.sl, to.grh.flow_label) = (tuning.service_level.unwrap_or(0), 0);
            to.grh.traffic_class = tuning.traffic_class().unwrap_or(0);
        }
        to.grh.hop_limit = tuning.hop_limit.unwrap_or(to.grh.hop_limit);
        // SAFETY: the domain is kept, and dropped after the handle.
        let raw = unsafe {
            let created = sys::ibv_create_ah(domain.protection.get(), &mut route.0.ah_attr);
            Owned::new(created, sys::ibv_destroy_ah)
        }?;
        Ok(Self { raw, route, _domain: domain.clone() })
    }

    pub fn gid(&self) -> Ipv6Addr {
        // SAFETY: any bytes are a GID.
        unsafe { self.route.0.ah_attr.grh.dgid.raw }.into()
    }

    pub(super) fn destination(&self) -> sys::ud_t {
        let GroupRoute(route) = &self.route;
        sys::ud_t { ah: self.raw.get(), remote_qpn: route.qp_num, remote_qkey: route.qkey }
    }
}
