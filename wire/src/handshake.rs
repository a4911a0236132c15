//! The private data of a connection request, and of its answer.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::frame::{VERSION, cluster_hash};
use crate::{LinkId, NodeId, Settings};

const MAGIC: [u8; 4] = *b"Fcst";
const OBSERVER: u8 = 1;
const SEALED: u8 = 2;

/// Why a node would not take a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("it is not a Fabricast node")]
    NotFabricast = 1,
    #[error("it speaks no version of the protocol that this node does; upgrade the older one")]
    Version,
    #[error("it belongs to another cluster; give both nodes the same `cluster`")]
    Cluster,
    #[error("it is this node itself")]
    Yourself,
    #[error("another node has that address now")]
    Replaced,
    #[error("it has as many peers as it can hold")]
    Full,
    #[error("it is shutting down")]
    Leaving,
    #[error("it refused this node's key; give both nodes the same `key_file`")]
    Key,
    #[error("only one of the two has a key; give both nodes the same `key_file`")]
    Sealing,
    #[error("it has another `multicast_group`; give both nodes the same")]
    MulticastGroup,
    #[error("it has another `multicast_port`; give both nodes the same")]
    MulticastPort,
}

impl Refusal {
    fn from_code(code: u8) -> Self {
        use Refusal::*;
        let known = [
            Version,
            Cluster,
            Yourself,
            Replaced,
            Full,
            Leaving,
            Key,
            Sealing,
            MulticastGroup,
            MulticastPort,
        ];
        known.into_iter().find(|&refusal| refusal as u8 == code).unwrap_or(NotFabricast)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Greeting {
    magic: [u8; 4],
    oldest_version: u8,
    newest_version: u8,
    refusal: u8,
    flags: u8,
    cluster: U64,
    node: U64,
    /// The node that the sender means to reach, or zero for whoever is there.
    expected: U64,
    /// The sender's number for this link.
    link: U64,
    discovery_group: [u8; 4],
    multicast_port: U16,
}

impl Greeting {
    pub(crate) fn new(cluster: u64, node: NodeId) -> Self {
        Self {
            magic: MAGIC,
            oldest_version: VERSION,
            newest_version: VERSION,
            refusal: 0,
            flags: 0,
            cluster: cluster.into(),
            node: node.0.into(),
            expected: 0.into(),
            link: 0.into(),
            discovery_group: [0; 4],
            multicast_port: 0.into(),
        }
    }

    pub fn of(settings: &Settings) -> Self {
        Self {
            flags: (u8::from(settings.is_observer) * OBSERVER)
                | (u8::from(settings.is_sealed) * SEALED),
            discovery_group: settings.discovery_group.octets(),
            multicast_port: settings.multicast_port.into(),
            ..Self::new(cluster_hash(&settings.cluster), settings.node)
        }
    }

    /// The newest that both speak.
    pub fn common_version(&self, theirs: &Self) -> Option<u8> {
        let newest = self.newest_version.min(theirs.newest_version);
        (newest >= self.oldest_version.max(theirs.oldest_version)).then_some(newest)
    }

    pub fn is_observer(&self) -> bool {
        self.flags & OBSERVER != 0
    }

    pub fn is_sealed(&self) -> bool {
        self.flags & SEALED != 0
    }

    pub fn node(&self) -> NodeId {
        NodeId(self.node.get())
    }

    pub fn link(&self) -> LinkId {
        LinkId(self.link.get())
    }

    pub fn to(mut self, expected: Option<NodeId>, link: LinkId) -> Vec<u8> {
        self.expected = expected.map_or(0, |node| node.0).into();
        self.link = link.0.into();
        self.as_bytes().into()
    }

    pub fn refusing(mut self, refusal: Refusal) -> Vec<u8> {
        self.refusal = refusal as u8;
        self.as_bytes().into()
    }

    /// Checks a peer's greeting against this one.
    pub fn check(&self, private_data: &[u8]) -> Result<Self, Refusal> {
        let theirs = Self::read(private_data).ok_or(Refusal::NotFabricast)?;
        if self.common_version(&theirs).is_none() {
            Err(Refusal::Version)
        } else if theirs.cluster != self.cluster {
            Err(Refusal::Cluster)
        } else if theirs.expected != 0 && theirs.expected != self.node {
            Err(Refusal::Replaced)
        } else if theirs.node == self.node {
            Err(Refusal::Yourself)
        } else if (theirs.flags ^ self.flags) & SEALED != 0 {
            Err(Refusal::Sealing)
        } else if theirs.discovery_group != self.discovery_group {
            Err(Refusal::MulticastGroup)
        } else if theirs.multicast_port != self.multicast_port {
            Err(Refusal::MulticastPort)
        } else {
            Ok(theirs)
        }
    }

    /// `None` if no node of ours refused: the kernel does so too, where nobody listens.
    pub fn refusal_in(private_data: &[u8]) -> Option<Refusal> {
        Self::read(private_data).map(|greeting| Refusal::from_code(greeting.refusal))
    }

    fn read(private_data: &[u8]) -> Option<Self> {
        let (greeting, _padding) = Self::read_from_prefix(private_data).ok()?;
        (greeting.magic == MAGIC).then_some(greeting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_in_a_greeting_has_its_own_refusal() {
        let (ours, theirs) = (Greeting::new(1, NodeId(10)), Greeting::new(1, NodeId(20)));
        let newer = Greeting { oldest_version: VERSION + 1, newest_version: VERSION + 2, ..theirs };
        for (request, refusal) in [
            (b"GET / HTTP/1.1".to_vec(), Refusal::NotFabricast),
            (newer.to(None, LinkId(0)), Refusal::Version),
            (Greeting::new(2, NodeId(20)).to(None, LinkId(0)), Refusal::Cluster),
            (theirs.to(Some(NodeId(11)), LinkId(0)), Refusal::Replaced),
            (ours.to(None, LinkId(0)), Refusal::Yourself),
            (Greeting { flags: SEALED, ..theirs }.to(None, LinkId(0)), Refusal::Sealing),
            (
                Greeting { discovery_group: [239; 4], ..theirs }.to(None, LinkId(0)),
                Refusal::MulticastGroup,
            ),
            (
                Greeting { multicast_port: 1.into(), ..theirs }.to(None, LinkId(0)),
                Refusal::MulticastPort,
            ),
        ] {
            assert_eq!(ours.check(&request).err(), Some(refusal));
            assert_eq!(Greeting::refusal_in(&ours.refusing(refusal)), Some(refusal));
        }
    }

    #[test]
    fn a_padded_greeting_with_an_overlapping_version_range_is_taken() {
        let theirs = Greeting { newest_version: VERSION + 5, ..Greeting::new(1, NodeId(20)) };
        let request = [theirs.to(Some(NodeId(10)), LinkId(3)), vec![0; 16]].concat();
        let taken = Greeting::new(1, NodeId(10)).check(&request).unwrap();
        assert_eq!((taken.node(), taken.link()), (NodeId(20), LinkId(3)));
        let between = Greeting { newest_version: VERSION + 2, ..Greeting::new(1, NodeId(10)) };
        assert_eq!(
            [between.common_version(&taken), taken.common_version(&between)],
            [Some(VERSION + 2); 2]
        );
    }
}
