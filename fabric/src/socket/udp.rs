//! UDP sockets, on IPv4 or IPv6.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};

use super::batch;
use super::device::Sockets;
use crate::SOCKET_BUFFER;
use crate::tuning::group_for;

/// One that can receive long bursts.
pub fn roomy_socket(local: IpAddr) -> io::Result<Socket> {
    let domain = Domain::for_address((local, 0).into());
    let socket = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
    socket.set_recv_buffer_size(SOCKET_BUFFER)?;
    // Both only add speed: the first needs a privilege, the second Linux 5.0.
    let _ = batch::set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, SOCKET_BUFFER as _);
    let _ = batch::set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    Ok(socket)
}

fn tune_sending(sockets: &Sockets, socket: &Socket) -> io::Result<()> {
    sockets.set_traffic_class(socket.into())?;
    // A datagram above a lowered MTU must fail, so that the size is measured again.
    match sockets.address {
        IpAddr::V4(_) => sockopt::set_ip_mtu_discover(socket, sockopt::Ipv4PathMtuDiscovery::DO)?,
        IpAddr::V6(_) => sockopt::set_ipv6_mtu_discover(socket, sockopt::Ipv6PathMtuDiscovery::DO)?,
    }
    socket.set_send_buffer_size(SOCKET_BUFFER)
}

/// A connected socket keeps its route, which saves half a microsecond of each send.
pub fn connect(sockets: &Sockets, node: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(node), Type::DGRAM.nonblocking(), None)?;
    tune_sending(sockets, &socket)?;
    socket.bind(&SocketAddr::new(sockets.address, 0).into())?;
    socket.connect(&node.into()).map(|()| socket)
}

/// The one for all groups.
pub struct Udp {
    pub socket: Socket,
    local: IpAddr,
    interface: u32,
    port: u16,
    loops_back: Cell<bool>,
}

impl Udp {
    pub fn open(sockets: &Sockets, interface: &str) -> io::Result<Self> {
        let (local, port) = (sockets.address, sockets.tuning.multicast_port);
        let socket = roomy_socket(local)?;
        let index = rustix::net::netdevice::name_to_index(&socket, interface)?;
        let udp = Self { socket, local, interface: index, port, loops_back: true.into() };
        let (socket, hops) = (&udp.socket, sockets.tuning.hop_limit.unwrap_or(1).into());
        socket.set_reuse_address(true)?;
        // Groups need the wildcard address; the device keeps every other network out.
        socket.bind_device(Some(interface.as_bytes()))?;
        udp.aim(socket)?;
        tune_sending(sockets, socket)?;
        if local.is_ipv4() {
            socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())?;
            socket.set_multicast_all_v4(false).and(socket.set_multicast_ttl_v4(hops))?;
        } else {
            socket
                .set_only_v6(true)
                .and(socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into()))?;
            socket.set_multicast_all_v6(false).and(socket.set_multicast_hops_v6(hops))?;
        }
        Ok(udp)
    }

    fn aim(&self, socket: &Socket) -> io::Result<()> {
        match self.local {
            IpAddr::V4(local) => socket.set_multicast_if_v4(&local),
            IpAddr::V6(_) => socket.set_multicast_if_v6(self.interface),
        }
    }

    #[inline]
    pub fn address_of(&self, group: Ipv4Addr) -> SocketAddr {
        (group_for(self.local, group), self.port).into()
    }

    /// Whether this host's members of a group get what is sent to it from now on.
    #[inline]
    pub fn loop_back(&self, wanted: bool) -> io::Result<()> {
        match self.local {
            _ if self.loops_back.get() == wanted => {}
            IpAddr::V4(_) => self.socket.set_multicast_loop_v4(wanted)?,
            IpAddr::V6(_) => self.socket.set_multicast_loop_v6(wanted)?,
        }
        self.loops_back.set(wanted);
        Ok(())
    }

    /// What the interface's MTU leaves for a datagram.
    pub fn largest(&self) -> io::Result<usize> {
        let probe = Socket::new(self.socket.domain()?, Type::DGRAM, None)?;
        self.aim(&probe)?;
        // Connecting looks the route up, and sends nothing.
        probe.connect(&self.address_of(Ipv4Addr::new(239, 0, 0, 1)).into())?;
        let (mtu, headers) = if self.local.is_ipv4() {
            (sockopt::ip_mtu(&probe)?, 28)
        } else {
            (sockopt::ipv6_mtu(&probe)?, 48)
        };
        Ok(mtu.saturating_sub(headers) as usize)
    }

    pub fn set_member(&self, group: Ipv4Addr, is_member: bool) -> io::Result<()> {
        match (group_for(self.local, group), self.local, is_member) {
            (IpAddr::V6(group), _, true) => self.socket.join_multicast_v6(&group, self.interface),
            (IpAddr::V6(group), _, false) => self.socket.leave_multicast_v6(&group, self.interface),
            (_, IpAddr::V4(local), true) => self.socket.join_multicast_v4(&group, &local),
            (_, IpAddr::V4(local), false) => self.socket.leave_multicast_v4(&group, &local),
            _ => Ok(()),
        }
    }
}
