//! What can be done to a host.

use super::{Host, Kind};

impl Host {
    fn add_rule(&self, rule: &str) {
        self.run(&format!(
            "nft 'add table ip faults
                add chain ip faults input {{ type filter hook input priority 0; }}
                add rule ip faults input {rule}'"
        ));
    }

    /// On arrival, because a sender's firewall would put a Soft-RoCE QP in the error state.
    fn drop_arriving(&self, which: &str) {
        self.add_rule(&format!("{which} counter drop"));
    }

    /// `which` is a match of nftables.
    pub fn count(&self, which: &str) {
        self.add_rule(&format!("{which} counter"));
    }

    pub fn lose_multicast(&self, percent: u32) {
        self.drop_arriving(&format!("ip daddr 224.0.0.0/4 numgen random mod 100 < {percent}"));
    }

    pub fn block_multicast(&self) {
        self.drop_arriving("ip daddr 224.0.0.0/4");
    }

    fn unicast_datagrams(&self) -> String {
        format!("ip daddr {} ip protocol udp", self.address)
    }

    pub fn lose_unicast_datagrams(&self, percent: u32) {
        let ours = self.unicast_datagrams();
        self.drop_arriving(&format!("{ours} numgen random mod 100 <= {}", percent - 1));
    }

    /// Answers them as a closed port would.
    pub fn refuse_unicast_datagrams(&self) {
        self.add_rule(&format!("{} reject", self.unicast_datagrams()));
    }

    /// Holds what this host sends to 50 Mbit/s, so that its sockets fill. `mend` leaves it so.
    pub fn slow_sending(&self) {
        let queue = "tbf rate 50mbit burst 10k limit 90m";
        self.run(&format!("tc qdisc replace dev {} root {queue}", self.interface));
    }

    /// Drops all that comes from `other`, and nothing that goes to it.
    pub fn stop_hearing(&self, other: &Host) {
        self.drop_arriving(&format!("ip saddr {}", other.address));
    }

    /// The packets that the methods above have dropped or counted.
    pub fn packets_counted(&self) -> u64 {
        let rules = self.run("nft list ruleset");
        let counts = rules.split("packets ").skip(1);
        counts.filter_map(|rest| rest.split(' ').next()?.parse::<u64>().ok()).sum()
    }

    /// Loses about a tenth of multicast, in runs.
    pub fn lose_multicast_in_bursts(&self) {
        self.drop_arriving("ip daddr 224.0.0.0/4 numgen inc mod 200 < 20");
    }

    /// Doubles, delays and so reorders what this host sends. Only Soft-RoCE's kernel can.
    pub fn disorder_sending(&self) {
        self.run("tc qdisc replace dev bond0 root netem delay 2ms 2ms duplicate 10%");
    }

    /// Makes the bond use its other NIC. Its MAC address changes, unless it is set not to.
    pub fn fail_over(&self) {
        self.run(
            "cd /sys/class/net/bond0/bonding
            if grep -q eth0 active_slave; then echo eth1; else echo eth0; fi >active_slave",
        );
    }

    /// The switch would flood multicast to it, as none that tracks groups does. `mend` leaves it so.
    pub fn unplug_standby_nic(&self) {
        let active = self.run("cat /sys/class/net/bond0/bonding/active_slave");
        self.switch.run(&format!(
            "ip link set {}-{} nomaster",
            self.name,
            u8::from(active == "eth0")
        ));
    }

    /// Whether the bond changes its MAC address when it fails over. It drops the link a moment.
    pub fn set_failover_changes_mac(&self, changes: bool) {
        let mode = if changes { "active" } else { "none" };
        self.run(&format!(
            "ip -b - <<<'link set eth0 nomaster\nlink set eth1 nomaster
            link set bond0 type bond fail_over_mac {mode}
            link set eth0 down\nlink set eth1 down
            link set eth0 master bond0\nlink set eth1 master bond0'"
        ));
    }

    /// A bond loses its NICs, and so its carrier. It is not itself set down: on Linux 6.12 that
    /// stops its Soft-RoCE device from ever connecting again, whatever programs do.
    pub fn take_link_down(&self) {
        self.run(match self.kind {
            Kind::SoftRoce => {
                "active=$(</sys/class/net/bond0/bonding/active_slave)
                ip -b - <<<\"link set eth$((1 - ${active#eth})) nomaster\n\
                link set $active nomaster\""
            }
            Kind::Namespaces | Kind::Loopback => "ip link set eth0 down",
        });
    }

    pub fn remove_address(&self) {
        self.run(&format!("ip address flush dev {}", self.interface));
    }

    /// The switch's ports too, because a virtual NIC would go on taking larger frames.
    pub fn lower_mtu(&self) {
        self.run(&format!("ip link set {} mtu 1200", self.interface));
        self.set_port_mtu(1200);
    }

    /// Without it, the kernel cuts each large send into packets before the switch.
    pub fn set_segmentation_offload(&self, on: bool) {
        let segments = if on { 65535 } else { 1 };
        self.run(&format!("ip link set {} gso_max_segs {segments}", self.interface));
    }

    /// It returns only once every program has let go of the device.
    pub fn remove_device(&self) {
        self.run("rdma link delete rxe0");
    }

    /// Stops the whole machine, kernel and all, while `meanwhile` runs. For Soft-RoCE.
    pub fn freeze<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        self.switch.run(&format!("kill -STOP ${}", self.name));
        let result = meanwhile();
        self.switch.run(&format!("kill -CONT ${}", self.name));
        result
    }

    fn set_port_mtu(&self, mtu: u32) {
        // A veth would pass a train of datagrams whole, however long each is.
        let offload = match self.kind {
            Kind::Namespaces if mtu < self.mtu => "gso_max_segs 1",
            Kind::Namespaces => "gso_max_segs 65535",
            Kind::SoftRoce | Kind::Loopback => "",
        };
        let ports = if self.kind == Kind::SoftRoce { "0 1" } else { "0" };
        self.switch.run(&format!(
            "for port in {ports}; do ip link set {}-$port mtu {mtu} {offload}; done",
            self.name
        ));
    }

    /// Ends every fault.
    pub fn mend(&self) {
        self.set_port_mtu(9000);
        self.run(&self.setup_script());
    }
}
