//! What to do about a fault, whether a CM event, a device event or an error completion told of it.

use std::net::Ipv4Addr;

use fabricast_fabric::Fault;

use super::Owner;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recovery {
    /// Leave the group and join it again, with a new address handle.
    Rejoin(Ipv4Addr),
    /// A new id and UD QP, and every group again.
    RebuildMulticast,
    /// A new link to that peer.
    Reconnect,
    /// Release all that is on the device, and build it again on whichever has the address.
    RebuildAll,
}

pub fn recovery_for(owner: Owner, fault: Fault) -> Recovery {
    use Fault::*;
    match (owner, fault) {
        (
            _,
            AddressChange | DeviceRemoval | CompletionQueueError | GidChange | LidChange | PortDown
            | PortActive,
        ) => Recovery::RebuildAll,
        (Owner::Device(_) | Owner::Listener(_), _) => Recovery::RebuildAll,
        (Owner::Multicast(_), MulticastError(group)) => Recovery::Rejoin(group),
        (Owner::Multicast(_), _) => Recovery::RebuildMulticast,
        (Owner::Link(_), _) => Recovery::Reconnect,
    }
}

#[cfg(test)]
mod tests {
    use fabricast_wire::LinkId;

    use super::*;

    const LINK: Owner = Owner::Link(LinkId(1));
    const MULTICAST: Owner = Owner::Multicast(1);

    #[test]
    fn a_fault_of_the_device_rebuilds_everything_whichever_id_hears_of_it() {
        for owner in [LINK, MULTICAST, Owner::Listener(1), Owner::Device(1)] {
            for fault in [Fault::AddressChange, Fault::DeviceRemoval, Fault::CompletionQueueError] {
                assert_eq!(recovery_for(owner, fault), Recovery::RebuildAll);
            }
        }
    }

    #[test]
    fn a_fault_of_one_resource_touches_no_other() {
        let group = Ipv4Addr::new(239, 1, 2, 3);
        assert_eq!(recovery_for(MULTICAST, Fault::MulticastError(group)), Recovery::Rejoin(group));
        assert_eq!(recovery_for(MULTICAST, Fault::QueuePairError), Recovery::RebuildMulticast);
        for fault in [Fault::Disconnected, Fault::Unreachable, Fault::QueuePairError, Fault::Panic]
        {
            assert_eq!(recovery_for(LINK, fault), Recovery::Reconnect);
        }
    }
}
