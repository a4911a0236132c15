//! Hosts on a private switch, which run the real binaries. No packet can leave a lab.
//!
//! It is for tests, so a failure is a panic, with what each running program last printed.

mod faults;
mod host;
mod monitor;
mod process;
mod shell;

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

pub use host::Host;
use monitor::Monitor;
pub use process::Process;
use shell::{Shell, quoted};

/// How long anything may take before it counts as stuck.
const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until the condition gives something, or gives up.
pub fn wait_until<T>(mut condition: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match condition() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            found => return found,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// QEMU machines with Debian's kernel and a Soft-RoCE device. See `lab/prepare`.
    SoftRoce,
    /// Network namespaces, for the socket back end.
    Namespaces,
    /// Plain processes. It needs no privilege, and has no faults.
    Loopback,
}

pub struct Lab {
    pub hosts: Vec<Host>,
    kind: Kind,
    folder: PathBuf,
    switch: Arc<Shell>,
    switch_process: Child,
    monitors: OnceLock<Vec<Monitor>>,
}

/// Where cargo has put the workspace's binaries.
fn programs() -> PathBuf {
    let this = std::env::current_exe().unwrap();
    this.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap().into()
}

fn text(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

impl Lab {
    /// An Ethernet MTU of 4200 gives RoCE its largest, 4096.
    pub const MTU: u32 = 4200;

    pub fn start(kind: Kind, hosts: usize) -> Self {
        let folder = tempfile::Builder::new().prefix("fabricast-lab").tempdir().unwrap().keep();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let switch_process = Command::new("unshare")
            .args(if kind == Kind::Loopback {
                &["bash"][..]
            } else {
                &["--net", "--mount", "bash"]
            })
            .stdin(OwnedFd::from(theirs.try_clone().unwrap()))
            .stdout(OwnedFd::from(theirs))
            .current_dir(&folder)
            .process_group(0)
            .spawn()
            .expect("cannot run unshare");
        let switch = Arc::new(Shell::new(ours));
        // However this process ends, the shell then ends too, and takes the lab with it.
        switch.run(&format!(
            "trap 'rm -rf \"$PWD\"; kill -KILL 0' EXIT; PATH={}:$PATH:/usr/sbin:/sbin",
            text(&programs())
        ));
        let mut lab = Self {
            hosts: Vec::new(),
            kind,
            folder,
            switch,
            switch_process,
            monitors: OnceLock::new(),
        };
        if kind != Kind::Loopback {
            lab.switch.run(
                "mount -t tmpfs run /run &&
                ip link add switch mtu 9000 type bridge mcast_snooping 0 &&
                ip link set switch up",
            );
            // A firewall in the switch would take the senders' time.
            lab.switch.run(
                "filter=/proc/sys/net/bridge/bridge-nf-call-iptables
                [ ! -e $filter ] || echo 0 >$filter",
            );
        }
        lab.hosts = (1..=hosts).map(|number| lab.add_host(number)).collect();
        if kind == Kind::SoftRoce {
            lab.hosts.iter().for_each(|host| host.shell.wait_for_boot());
            lab.on_each_host(|host| drop(host.shell.run(BOOT)));
        }
        lab.set_mtu(Self::MTU);
        lab
    }

    /// Three Soft-RoCE hosts, for one test of a program at a time, since booting takes seconds.
    pub fn shared() -> Turn {
        static LAB: Mutex<Option<Lab>> = Mutex::new(None);
        let mut lab = LAB.lock().unwrap_or_else(PoisonError::into_inner);
        match &mut *lab {
            Some(lab) => lab.set_mtu(Self::MTU),
            none => *none = Some(Self::start(Kind::SoftRoce, 3)),
        }
        Turn(lab)
    }

    pub fn is_rdma(&self) -> bool {
        self.kind == Kind::SoftRoce
    }

    /// Starts or stops its machines. Their clocks stop too, so no program can tell.
    pub fn set_running(&self, runs: bool) {
        let command = if runs { "cont" } else { "stop" };
        let machines = self.hosts.iter().filter(|_| self.is_rdma());
        let connect = |it: &Host| Monitor::connect(&self.folder.join(format!("{}.qmp", it.name)));
        let monitors = self.monitors.get_or_init(|| machines.map(connect).collect());
        let answers: Vec<_> = monitors.iter().map(|it| it.start(command)).collect();
        answers.into_iter().for_each(|wait| wait());
    }

    /// All that its hosts have sent. It asks none of them.
    pub fn packets_sent(&self) -> u64 {
        let path = format!("/proc/{}/net/dev", self.switch_process.id());
        let table = std::fs::read_to_string(path).unwrap();
        let ports = table.lines().filter(|line| line.trim_start().starts_with("host"));
        ports.filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok()).sum()
    }

    /// It also ends every fault.
    pub fn set_mtu(&mut self, mtu: u32) {
        self.hosts.iter_mut().for_each(|host| host.mtu = mtu);
        if self.kind != Kind::Loopback {
            self.on_each_host(Host::mend);
        }
    }

    /// Puts a file in the folder that every host's programs start in.
    pub fn write(&self, name: &str, contents: &[u8]) {
        std::fs::write(self.folder.join(name), contents).unwrap();
    }

    /// All that crosses the switch while `meanwhile` runs.
    pub fn capture(&self, meanwhile: impl FnOnce()) -> Vec<u8> {
        self.switch.run(
            "rm -f capture*
            tcpdump -Z root -B 65536 --immediate-mode -U -i any -w capture 2>capture.log &
            capturing=$!
            until grep -qs listening capture.log; do sleep 0.05; done",
        );
        meanwhile();
        self.switch.run("kill $capturing; wait $capturing");
        std::fs::read(self.folder.join("capture")).unwrap()
    }

    fn on_each_host(&self, action: impl Fn(&Host) + Sync) {
        std::thread::scope(|scope| {
            for host in &self.hosts {
                scope.spawn(|| action(host));
            }
        });
    }

    fn add_host(&self, number: usize) -> Host {
        let name = format!("host{number}");
        let (shell, interface) = match self.kind {
            Kind::SoftRoce => (self.start_machine(&name, number), "bond0"),
            Kind::Namespaces => {
                self.switch.run(&format!(
                    "ip netns add {name} &&
                    ip link add {name}-0 mtu 9000 master switch up type veth peer eth0 netns {name}"
                ));
                (self.switch.clone(), "eth0")
            }
            Kind::Loopback => (self.switch.clone(), "lo"),
        };
        let address = if self.kind == Kind::Loopback {
            "127.0.0.1".into()
        } else {
            format!("192.0.2.{number}")
        };
        let (folder, switch) = (self.folder.clone(), self.switch.clone());
        Host { name, address, interface, kind: self.kind, mtu: Self::MTU, folder, shell, switch }
    }

    fn start_machine(&self, name: &str, number: usize) -> Arc<Shell> {
        let series = std::env::var("LAB_KERNEL").unwrap_or("6.12".into());
        let kernel = programs().with_file_name("lab").join(series);
        assert!(kernel.join("initrd").exists(), "{} is missing: run ./x test", kernel.display());
        let listener = UnixListener::bind(self.folder.join(name)).unwrap();
        let mut script = String::new();
        let mut options = String::new();
        for nic in 0..2 {
            let tap = format!("{name}-{nic}");
            script += &format!(
                "ip tuntap add {tap} mode tap && ip link set {tap} mtu 9000 master switch up && "
            );
            options += &format!(
                " -netdev tap,id={tap},ifname={tap},script=no,downscript=no \
                -device virtio-net-pci,netdev={tap},mac=02:00:00:00:{number:02x}:0{nic},romfile="
            );
        }
        for (tag, path, access) in [
            ("machine", Path::new("/"), ",readonly=on,multidevs=remap"),
            ("modules", &kernel.join("lib/modules"), ",readonly=on"),
            ("programs", &programs(), ",readonly=on"),
            ("lab", &self.folder, ""),
        ] {
            options += &format!(
                " -virtfs local,mount_tag={tag},path={},security_model=none{access}",
                text(path)
            );
        }
        self.switch.run(&format!(
            "{script} {{ qemu-system-x86_64 -accel tcg -cpu max -m 1G -nodefaults -display none -no-reboot \
            -kernel {kernel}/vmlinuz -initrd {kernel}/initrd -append '{KERNEL_OPTIONS}' \
            -serial file:{name}.console -serial unix:{name} -qmp unix:{name}.qmp,server=on,wait=off \
            {options} &>{name}.log & {name}=$!; }}",
            kernel = text(&kernel),
        ));
        listener.set_nonblocking(true).unwrap();
        let (serial, _) = wait_until(|| listener.accept().ok()).expect("QEMU did not start");
        Arc::new(Shell::new(serial))
    }
}

const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 mitigations=off ipv6.autoconf=0 \
    bonding.max_bonds=0 cryptomgr.notests";

/// The kernel raises ADDR_CHANGE only when a bond's failover changes its MAC address.
const BOOT: &str = "cd /run/lab && export PATH=/run/programs:/usr/sbin:/usr/bin:/sbin:/bin &&
    modprobe -a virtio_net bonding rdma_rxe rdma_ucm nf_tables &&
    ip link add bond0 type bond mode active-backup miimon 100 fail_over_mac active";

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for file in self
                .hosts
                .iter()
                .flat_map(|host| ["console", "log"].map(|it| format!("{}.{it}", host.name)))
            {
                eprint!("{}", std::fs::read_to_string(self.folder.join(file)).unwrap_or_default());
            }
        }
        // The shell's trap does the rest.
        let _ = Command::new("bash")
            .arg("-c")
            .arg(format!("kill {}", self.switch_process.id()))
            .status();
        let _ = self.switch_process.wait();
    }
}

/// One test's use of the shared lab.
pub struct Turn(MutexGuard<'static, Option<Lab>>);

impl Deref for Turn {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        self.0.as_ref().unwrap()
    }
}

impl std::ops::DerefMut for Turn {
    fn deref_mut(&mut self) -> &mut Lab {
        self.0.as_mut().unwrap()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // A failed test may have left it in any state.
        self.0.take_if(|_| std::thread::panicking());
    }
}
