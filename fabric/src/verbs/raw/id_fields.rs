//! What the library knows of an id.

use std::net::{IpAddr, SocketAddr};

use super::sys;
use super::watched_devices::name_of;
use crate::ids::IdReport;

/// The source and the destination, where they are IP addresses.
pub fn addresses_of(id: &sys::rdma_cm_id) -> [Option<SocketAddr>; 2] {
    let (source, destination) = (&id.route.addr.src_addr_union, &id.route.addr.dst_addr_union);
    // SAFETY: the arms are plain data, and the family says which has meaning.
    let both =
        unsafe { [(source.src_sin, source.src_sin6), (destination.dst_sin, destination.dst_sin6)] };
    both.map(|(v4, v6)| {
        let address: IpAddr = match v4.sin_family.into() {
            libc::AF_INET => v4.sin_addr.s_addr.to_ne_bytes().into(),
            libc::AF_INET6 => v6.sin6_addr.s6_addr.into(),
            _ => return None,
        };
        Some((address, u16::from_be(v4.sin_port)).into()).filter(|_| !address.is_unspecified())
    })
}

pub fn describe(id: &sys::rdma_cm_id, row: &mut IdReport) {
    [row.source, row.destination] = addresses_of(id);
    // SAFETY: each pointer is null, or lives as long as the id has it.
    let (context, queue_pair) = unsafe { (id.verbs.as_ref(), id.qp.as_ref()) };
    (row.qp_number, row.qp_type) = queue_pair.map(|it| (it.qp_num, it.qp_type.into())).unzip();
    if let Some(context) = context {
        // SAFETY: a context keeps its device.
        let (name, node_type) = unsafe { (name_of(context.device), (*context.device).node_type) };
        (row.device, row.port, row.node_type) =
            (Some(name), Some(id.port_num.into()), Some((node_type as u32).into()));
    }
}
