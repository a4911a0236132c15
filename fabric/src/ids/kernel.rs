//! Every cm_id on the host, from the kernel's RDMA netlink interface (`rdma/rdma_netlink.h`).

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use fabricast_wire::Name;
use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage,
    NlasIterator,
};
use netlink_sys::Socket;

use super::IdReport;
use crate::Result;
use crate::error::Doing;
use crate::netlink::{malformed, split};

const NLDEV: u16 = 5 << 10;
const GET_DEVICES: u16 = NLDEV + 1;
const GET_QPS: u16 = NLDEV + 10;
const GET_IDS: u16 = NLDEV + 11;

const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const PORT: u16 = 3;
const NODE_TYPE: u16 = 14;
const QPS: u16 = 19;
const QP_NUMBER: u16 = 21;
const QP_TYPE: u16 = 26;
const STATE: u16 = 27;
const PID: u16 = 28;
const MODULE: u16 = 29;
const IDS: u16 = 30;
const PORT_SPACE: u16 = 32;
const SOURCE: u16 = 33;
const DESTINATION: u16 = 34;

#[derive(Default)]
pub struct Attributes<'a>(Vec<(u16, &'a [u8])>);

impl<'a> Attributes<'a> {
    fn of(bytes: &'a [u8]) -> io::Result<Self> {
        let all = NlasIterator::new(bytes).map_err(malformed)?;
        Ok(Self(all.map(|it| (it.kind_bare(), it.value())).collect()))
    }

    fn get(&self, kind: u16) -> Option<&'a [u8]> {
        self.0.iter().find(|it| it.0 == kind).map(|it| it.1)
    }

    fn number(&self, kind: u16) -> io::Result<Option<u32>> {
        let number = self.get(kind).map(|bytes| match *bytes {
            [byte] => Ok(byte.into()),
            [a, b, c, d] => Ok(u32::from_ne_bytes([a, b, c, d])),
            _ => Err(malformed(format!("attribute {kind} is no number"))),
        });
        number.transpose()
    }

    fn name(&self, kind: u16) -> Option<Name> {
        Some(Name::lossy(String::from_utf8_lossy(self.get(kind)?).trim_end_matches('\0')))
    }

    /// `None` for a family other than IP's.
    fn address(&self, kind: u16) -> io::Result<Option<SocketAddr>> {
        let Some(bytes) = self.get(kind) else { return Ok(None) };
        let bytes =
            bytes.first_chunk::<24>().ok_or_else(|| malformed("an address is cut short"))?;
        let [f0, f1, p0, p1, a, b, c, d, v6 @ ..] = *bytes;
        let address: IpAddr = match u16::from_ne_bytes([f0, f1]).into() {
            libc::AF_INET => [a, b, c, d].into(),
            libc::AF_INET6 => v6.into(),
            _ => return Ok(None),
        };
        Ok(Some((address, u16::from_be_bytes([p0, p1])).into()))
    }
}

/// A long table comes in many messages, and those in many datagrams.
fn dump(socket: &Socket, command: u16, device: Option<u32>) -> io::Result<Vec<DefaultMessage>> {
    let (mut attributes, mut request, mut messages) = (Vec::new(), Vec::new(), Vec::new());
    let index =
        Vec::from_iter(device.map(|it| DefaultNla::new(DEVICE_INDEX, it.to_ne_bytes().into())));
    index.emit(&mut attributes).map_err(io::Error::other)?;
    let header = NetlinkHeader::new(NLM_F_REQUEST | NLM_F_DUMP, 1, 0);
    let message = NetlinkMessage::new(header, DefaultMessage::new(command, attributes).into());
    message.emit(&mut request).map_err(io::Error::other)?;
    socket.send(&request, 0)?;
    while !split(&socket.recv_from_full()?.0, &mut messages)? {}
    Ok(messages)
}

fn entries(messages: &[DefaultMessage], table: u16) -> io::Result<Vec<Attributes<'_>>> {
    let mut entries = Vec::new();
    for message in messages {
        let table = Attributes::of(message.payload())?.get(table).unwrap_or_default();
        for (_, entry) in Attributes::of(table)?.0 {
            entries.push(Attributes::of(entry)?);
        }
    }
    Ok(entries)
}

pub fn read_ids(
    device: &Attributes<'_>,
    ids: &[DefaultMessage],
    queue_pairs: &[DefaultMessage],
) -> io::Result<Vec<IdReport>> {
    // An id's own type is only the kernel's guess from its port space.
    let types = entries(queue_pairs, QPS)?
        .into_iter()
        .map(|it| Ok((it.number(QP_NUMBER)?, it.number(QP_TYPE)?)));
    let types = types.collect::<io::Result<HashMap<_, _>>>()?;
    let read = |entry: Attributes<'_>| {
        let mut id = IdReport::default();
        id.state = entry.number(STATE)?.map(Into::into).unwrap_or_default();
        id.port_space = entry.number(PORT_SPACE)?.map(Into::into).unwrap_or_default();
        id.qp_number = entry.number(QP_NUMBER)?;
        id.qp_type = id.qp_number.and_then(|it| *types.get(&Some(it))?).map(Into::into);
        (id.device, id.port) = (device.name(DEVICE_NAME), entry.number(PORT)?);
        id.node_type = device.number(NODE_TYPE)?.map(Into::into);
        (id.pid, id.program) = (entry.number(PID)?, entry.name(MODULE));
        id.source = entry.address(SOURCE)?;
        id.destination = entry.address(DESTINATION)?.filter(|it| !it.ip().is_unspecified());
        Ok(id)
    };
    entries(ids, IDS)?.into_iter().map(read).collect()
}

/// The kernel names the thread that made an id.
fn process_of(thread: u32) -> Option<(u32, Name)> {
    let read = |path| std::fs::read(path).ok().map(|it| String::from_utf8_lossy(&it).into_owned());
    let status = read(format!("/proc/{thread}/status"))?;
    let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())?;
    Some((pid, Name::lossy(read(format!("/proc/{pid}/comm"))?.trim_end())))
}

fn list() -> io::Result<Vec<IdReport>> {
    let socket = match Socket::new(libc::NETLINK_RDMA) {
        // The kernel has no RDMA, and so no ids.
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(Vec::new()),
        opened => opened?,
    };
    let mut all = Vec::new();
    for device in dump(&socket, GET_DEVICES, None)? {
        let device = Attributes::of(device.payload())?;
        let index = device.number(DEVICE_INDEX)?;
        all.extend(read_ids(
            &device,
            &dump(&socket, GET_IDS, index)?,
            &dump(&socket, GET_QPS, index)?,
        )?);
    }
    let interfaces = if_addrs::get_if_addrs()?;
    for id in &mut all {
        let interface = interfaces.iter().find(|it| Some(it.ip()) == id.source.map(|at| at.ip()));
        id.interface = interface.map(|it| Name::lossy(&it.name));
        if let Some((pid, program)) = id.pid.and_then(process_of) {
            (id.pid, id.program) = (Some(pid), Some(program));
        }
    }
    Ok(all)
}

/// Every cm_id on this host that is bound to a device, whichever program holds it. The kernel shows
/// those of the caller's own namespace of processes.
pub fn host_ids() -> Result<Vec<IdReport>> {
    list().doing("list the kernel's RDMA ids")
}

#[cfg(test)]
mod tests {
    use fabricast_wire::report::{IdState, PortSpace, QpType};

    use super::*;

    fn attributes(all: &[(u16, &[u8])]) -> Vec<u8> {
        let (all, mut bytes) =
            (all.iter().map(|it| DefaultNla::new(it.0, it.1.into())), Vec::new());
        all.collect::<Vec<_>>().emit(&mut bytes).unwrap();
        bytes
    }

    fn datagram(table: u16, entry: &[(u16, &[u8])]) -> Vec<u8> {
        let payload = attributes(&[(table, &attributes(&[(table + 1, &attributes(entry))]))]);
        let mut bytes = Vec::new();
        NetlinkMessage::from(DefaultMessage::new(GET_IDS, payload)).emit(&mut bytes).unwrap();
        bytes
    }

    fn an_id() -> Vec<u8> {
        let source =
            [&(libc::AF_INET as u16).to_ne_bytes()[..], &[0, 80, 10, 0, 0, 5], &[0; 120]].concat();
        let (number, space) = (17u32.to_ne_bytes(), 0x106u32.to_ne_bytes());
        datagram(
            IDS,
            &[
                (QP_NUMBER, &number),
                (QP_TYPE, &[2]),
                (STATE, &[5]),
                (PORT_SPACE, &space),
                (SOURCE, &source),
                (MODULE, b"a\x1b[2J\0"),
            ],
        )
    }

    fn read(ids: &[u8]) -> io::Result<Vec<IdReport>> {
        let (mut of_ids, mut of_qps) = (Vec::new(), Vec::new());
        split(ids, &mut of_ids)?;
        split(&datagram(QPS, &[(QP_NUMBER, &17u32.to_ne_bytes()), (QP_TYPE, &[3])]), &mut of_qps)?;
        read_ids(&Attributes(Vec::new()), &of_ids, &of_qps)
    }

    #[test]
    fn each_message_counts_and_the_type_is_the_queue_pairs_own() {
        let ids = read(&an_id().repeat(3)).unwrap();
        let id = &ids[2];
        assert_eq!(
            (id.state, id.port_space, id.qp_type),
            (IdState::Connect, PortSpace::Tcp, Some(QpType::Uc))
        );
        assert_eq!((id.source, id.program.as_deref()), ("10.0.0.5:80".parse().ok(), Some("a?[2J")));
    }

    #[test]
    fn a_cut_or_damaged_reply_is_an_error_and_never_a_panic() {
        let (whole, mut random) = (an_id(), fastrand::Rng::with_seed(1));
        assert!((1..whole.len()).all(|len| read(&whole[..len]).is_err()));
        let refused = (0..20_000).filter(|_| {
            let mut damaged = whole.clone();
            (0..3).for_each(|_| damaged[random.usize(..72)] = random.u8(..));
            read(&damaged).is_err()
        });
        assert!(refused.count() > 1000);
    }
}
