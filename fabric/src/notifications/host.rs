//! This host's interfaces, addresses, routes and RDMA devices.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use fabricast_wire::Name;
use netlink_packet_route::address::AddressAttribute;
use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteHeader};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::{Socket, SocketAddr};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Kind, Notification, RouteChange, Source, announce};

/// Waits a fifth of a second at most. False if none is readable.
fn wait_for<'a>(files: impl IntoIterator<Item = BorrowedFd<'a>>) -> bool {
    let mut files: Vec<_> =
        files.into_iter().map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
    poll(&mut files, Some(&Timespec { tv_sec: 0, tv_nsec: 200_000_000 }))
        .is_ok_and(|ready| ready > 0)
}

pub fn watch_interfaces() {
    const GROUPS: i32 = libc::RTMGRP_LINK
        | libc::RTMGRP_IPV4_IFADDR
        | libc::RTMGRP_IPV4_ROUTE
        | libc::RTMGRP_IPV6_IFADDR
        | libc::RTMGRP_IPV6_ROUTE;
    let socket = Socket::new(libc::NETLINK_ROUTE)
        .and_then(|it| it.bind(&SocketAddr::new(0, GROUPS as u32)).map(|()| it));
    let socket =
        socket.inspect_err(|error| Source::Interfaces.set_error(Some(error.to_string()))).ok();
    let mut interfaces = HashMap::new();
    while Source::Interfaces.goes_on() {
        if wait_for(socket.iter().map(AsFd::as_fd))
            && let Some(Err(error)) = socket.as_ref().map(|it| read_changes(it, &mut interfaces))
        {
            announce(Notification::Error {
                of: Kind::Route,
                reason: Name::lossy(&format!("some were lost: {error}")),
            });
        }
    }
}

fn read_changes(socket: &Socket, interfaces: &mut HashMap<Name, RouteChange>) -> io::Result<()> {
    let mut messages = Vec::new();
    crate::netlink::split(&socket.recv_from_full()?.0, &mut messages)?;
    for message in messages {
        let Some(change) = change_in(&message) else { continue };
        // The kernel tells of an interface for many other reasons.
        if let RouteChange::Interface { name, .. } = &change {
            let before = match message {
                Message::DelLink(_) => interfaces.remove(name),
                _ => interfaces.insert(name.clone(), change.clone()),
            };
            if before.as_ref() == Some(&change) {
                continue;
            }
        }
        announce(Notification::Route(change));
    }
    Ok(())
}

pub fn change_in(message: &Message) -> Option<RouteChange> {
    let is_present =
        matches!(message, Message::NewLink(_) | Message::NewAddress(_) | Message::NewRoute(_));
    match message {
        // A bridge tells of its ports in the same form.
        Message::NewLink(link) | Message::DelLink(link)
            if link.header.interface_family == AddressFamily::Unspec =>
        {
            let (mut name, mut mtu) = (None, 0);
            for attribute in &link.attributes {
                match attribute {
                    LinkAttribute::IfName(it) => name = Some(Name::lossy(it)),
                    LinkAttribute::Mtu(it) => mtu = *it,
                    _ => {}
                }
            }
            Some(RouteChange::Interface {
                name: name?,
                has_carrier: is_present && link.header.flags.contains(LinkFlags::LowerUp),
                mtu,
            })
        }
        Message::NewAddress(it) | Message::DelAddress(it) => {
            it.attributes.iter().rev().find_map(|attribute| {
                // With both, the first is the other end's.
                let (AddressAttribute::Address(address) | AddressAttribute::Local(address)) =
                    *attribute
                else {
                    return None;
                };
                Some(RouteChange::Address { address, prefix: it.header.prefix_len, is_present })
            })
        }
        Message::NewRoute(it) | Message::DelRoute(it)
            if it.header.table == RouteHeader::RT_TABLE_MAIN =>
        {
            let address = it.attributes.iter().find_map(|attribute| match *attribute {
                RouteAttribute::Destination(RouteAddress::Inet(address)) => Some(address.into()),
                RouteAttribute::Destination(RouteAddress::Inet6(address)) => Some(address.into()),
                _ => None,
            });
            Some(RouteChange::Network {
                address,
                prefix: it.header.destination_prefix_length,
                is_present,
            })
        }
        _ => None,
    }
}

/// A device that is being removed says nothing, and may wait to be closed, so each round lists them.
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
pub fn watch_devices() {
    use super::DeviceEvent;
    use crate::verbs::WatchedDevices;

    let mut devices = WatchedDevices::default();
    let mut known = devices.rescan();
    while Source::Devices.goes_on() {
        Source::Devices.set_error(devices.trouble());
        wait_for(devices.files());
        devices.read_events(announce);
        let present = devices.rescan();
        for (changed, event) in
            [(&known - &present, DeviceEvent::Removed), (&present - &known, DeviceEvent::Added)]
        {
            changed.into_iter().for_each(|device| announce(Notification::Device { device, event }));
        }
        known = present;
    }
}

#[cfg(not(any(feature = "rdma", feature = "rdma-dlopen")))]
pub fn watch_devices() {
    while Source::Devices.goes_on() {
        Source::Devices.set_error(Some(
            "this program was built without the `rdma` or `rdma-dlopen` feature".into(),
        ));
        wait_for([]);
    }
}
