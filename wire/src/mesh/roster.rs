//! What the rest of the node, and its reports, may know of the peers.

use std::net::SocketAddr;

use super::{Mesh, Standing};
use crate::NodeId;
use crate::report::{Heard, PeerReport};

impl Mesh {
    pub fn is_observer(&self, node: NodeId) -> bool {
        self.peers.get(&node).is_some_and(|peer| peer.standing == Standing::Observer)
    }

    pub fn address_of(&self, node: NodeId) -> Option<SocketAddr> {
        self.peers.get(&node)?.address
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.peers.values().filter_map(|peer| peer.address)
    }

    pub fn members(&self) -> impl Iterator<Item = (NodeId, PeerReport)> {
        let members = self.peers.iter().filter(|(_, peer)| peer.standing == Standing::Member);
        members.map(|(&node, peer)| {
            let (name, version) =
                (peer.name.clone(), peer.link.as_ref().and_then(|link| link.version));
            (
                node,
                PeerReport {
                    name,
                    address: peer.address,
                    has_link: peer.link.is_some(),
                    version,
                    round_trip: peer.round_trip,
                },
            )
        })
    }

    pub fn itself(&self) -> PeerReport {
        let (name, round_trip) = (self.name.clone(), Default::default());
        PeerReport { name, address: self.address, has_link: true, version: None, round_trip }
    }

    pub fn hear_sounding(&mut self, from: NodeId, is_full_size: bool) {
        let heard = if is_full_size { Heard::FullSize } else { Heard::SmallOnly };
        self.peers.entry(from).and_modify(|peer| peer.soundings = peer.soundings.max(heard));
    }

    pub fn soundings_from(&self, node: NodeId) -> Heard {
        self.peers.get(&node).map_or(Heard::Nothing, |peer| peer.soundings)
    }

    /// Control messages that wait for the node's link.
    pub fn backlog_to(&self, node: NodeId) -> usize {
        self.peers.get(&node).and_then(|peer| peer.link.as_ref()).map_or(0, |it| it.backlog.len())
    }
}
