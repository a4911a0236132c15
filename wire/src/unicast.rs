//! Datagrams to a single node. The node stands for a group of one, so all that proves, repairs and
//! gives up on a group serves for it too.

use std::net::{Ipv4Addr, SocketAddr};

/// It lies in 0.0.0.0/8, and never is the address of a packet. Of two nodes that share one, only
/// one answers its beacons, and the other stays on its link.
pub fn group_of_one(node: SocketAddr) -> Ipv4Addr {
    let hash = xxhash_rust::xxh3::xxh3_64(format!("{} {}", node.ip(), node.port()).as_bytes());
    Ipv4Addr::from_bits(hash as u32 >> 8)
}

pub fn is_group_of_one(group: Ipv4Addr) -> bool {
    group.octets()[0] == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_groups_of_version_1_stay_as_they_are() {
        let group = |node: &str| group_of_one(node.parse().unwrap()).to_string();
        assert_eq!(
            [group("10.0.0.6:7643"), group("[fd00::6]:7643")],
            ["0.225.89.27", "0.123.237.19"]
        );
    }
}
