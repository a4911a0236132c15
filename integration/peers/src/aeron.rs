//! Aeron, with the media driver run by the measuring thread: its INVOKER mode.

mod api;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::thread::yield_now;

use anyhow::{Context, Result};
use fabricast_workload::{Role, Seat, Stamp, Transport};

use self::api::{Client, Driver, Publication, Subscription};
use crate::meeting::{nap, wait_for};
use crate::{Meeting, Topic, is_timed, leads};

const PORT: u16 = 7010;
const IP_AND_UDP_HEADERS: usize = 28;
const FRAME_HEADER: usize = 32;
const FRAME_ALIGNMENT: usize = 32;
const LARGEST_MTU: usize = 65504;
const WINDOW_BYTES: usize = 2 << 20;
/// Work that is not urgent is done once in this many duty cycles.
const SELDOM: u32 = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    Unicast,
    Multicast(Timers),
    Ipc,
}

/// How soon a loss is repaired.
#[derive(Clone, Copy, PartialEq)]
pub enum Timers {
    Stock,
    Tuned,
}

pub struct Aeron {
    agents: Agents,
    publication: Option<Publication>,
    subscription: Option<Subscription>,
    prepared: Vec<u8>,
    fits_a_frame: bool,
    role: Role,
    meeting: Meeting,
}

impl Aeron {
    pub fn connect(seat: &Seat, medium: Medium) -> Result<Self> {
        let (meeting, role) = (Meeting::join(seat)?, seat.plan.role);
        let mtu = match medium {
            Medium::Ipc => LARGEST_MTU,
            _ => (seat.link_mtu - IP_AND_UDP_HEADERS).min(LARGEST_MTU),
        };
        let mtu = mtu - mtu % FRAME_ALIGNMENT;
        let fits_a_frame = seat.plan.size + FRAME_HEADER <= mtu;

        let owner = if medium == Medium::Ipc { meeting.first_receiver } else { std::process::id() };
        let path = PathBuf::from(format!("/dev/shm/fabricast-peer-{owner}"));
        let folder = (owner == std::process::id()).then(|| Folder(path.clone()));
        for (name, value) in settings(seat, medium, mtu, fits_a_frame) {
            // SAFETY: this process has no other thread.
            unsafe { std::env::set_var(format!("AERON_{name}"), value) };
        }
        let driver = folder.as_ref().map(|_| Driver::start(&path)).transpose()?;
        meeting.gather()?;
        let client = Client::connect(&path)?;
        // In shared memory a message does not pass through the driver.
        let driver_is_urgent = medium != Medium::Ipc || !is_timed(role);
        let mut agents =
            Agents { driver, client, driver_is_urgent, crowded: seat.crowded, turn: 0 };

        let subscription = Topic::received_by(role).map(|topic| {
            let channel = channel(seat, medium, topic, seat.address);
            client.subscribe(&channel, stream(topic), fits_a_frame, || agents.run_all())
        });
        let subscription = subscription.transpose()?;
        // A publication that finds nobody listening waits 100 ms before it tries again.
        meeting.gather_while(|| agents.run_all().and_then(|()| nap()))?;
        let publication = Topic::sent_by(role).map(|it| publish(seat, medium, it, &mut agents));
        let publication = publication.transpose()?;
        wait_for("Aeron to connect", || {
            agents.run_all()?;
            let hears_all = subscription.as_ref().is_none_or(|it| it.images() == seat.others.len());
            Ok((hears_all && publication.as_ref().is_none_or(|it| it.is_connected())).then_some(()))
        })?;
        meeting.gather_while(|| agents.run_all().and_then(|()| nap()))?;
        // Every file is mapped by now. Without their names, even a killed run leaves nothing.
        drop(folder);
        let prepared = vec![1; seat.plan.size];
        Ok(Self { agents, publication, subscription, prepared, fits_a_frame, role, meeting })
    }
}

/// Aeron's environment variables, less their prefix.
fn settings(
    seat: &Seat,
    medium: Medium,
    mtu: usize,
    fits_a_frame: bool,
) -> Vec<(&'static str, String)> {
    // Senders share the receiver's socket buffer, and must not overflow it together.
    let senders = if leads(seat.plan.role) { 1 } else { seat.others.len() };
    // With one datagram in flight, asking for a second only delays the first.
    let is_lone = is_timed(seat.plan.role) && seat.plan.rate.is_none() && fits_a_frame;
    let vectors = if is_lone { "1" } else { "16" };
    let (mtu, window) = (mtu.to_string(), (WINDOW_BYTES / senders).to_string());
    let mut settings = vec![
        ("THREADING_MODE", "INVOKER"),
        ("DIR_DELETE_ON_START", "true"),
        ("COUNTERS_BUFFER_LENGTH", "1m"),
        ("TERM_BUFFER_LENGTH", "8m"),
        ("IPC_TERM_BUFFER_LENGTH", "8m"),
        ("TERM_BUFFER_SPARSE_FILE", "false"),
        ("CLIENT_PRE_TOUCH_MAPPED_MEMORY", "true"),
        (if medium == Medium::Ipc { "IPC_MTU_LENGTH" } else { "MTU_LENGTH" }, &mtu),
        ("SOCKET_SO_SNDBUF", "4m"),
        ("SOCKET_SO_RCVBUF", "4m"),
        ("RCV_INITIAL_WINDOW_LENGTH", &window),
        // More that waits unsent in the log would only be colder when its turn came.
        ("PUBLICATION_TERM_WINDOW_LENGTH", "512k"),
        ("SENDER_IO_VECTOR_CAPACITY", vectors),
        ("RECEIVER_IO_VECTOR_CAPACITY", vectors),
        ("NETWORK_PUBLICATION_MAX_MESSAGES_PER_SEND", vectors),
    ];
    if medium == Medium::Multicast(Timers::Tuned) {
        settings.extend([
            ("NAK_MULTICAST_MAX_BACKOFF", "10us"),
            // Despite its name, it governs multicast too.
            ("RETRANSMIT_UNICAST_LINGER", "100us"),
            ("RCV_STATUS_MESSAGE_TIMEOUT", "1ms"),
        ]);
    }
    settings.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
}

fn stream(topic: Topic) -> i32 {
    topic as i32 + 1
}

fn channel(seat: &Seat, medium: Medium, topic: Topic, receiver: Ipv4Addr) -> String {
    match medium {
        Medium::Ipc => "aeron:ipc".to_owned(),
        Medium::Unicast => format!("aeron:udp?endpoint={receiver}:{PORT}"),
        Medium::Multicast(_) => {
            // Data takes an odd group, and control the next one.
            let (group, port) = (2 * topic as u8 + 1, PORT + topic as u16);
            format!("aeron:udp?endpoint=239.192.0.{group}:{port}|interface={}", seat.address)
        }
    }
}

fn publish(seat: &Seat, medium: Medium, topic: Topic, agents: &mut Agents) -> Result<Publication> {
    let (client, mut work) = (agents.client, || agents.run_all());
    // By default the fastest receiver sets the pace, and the others lose messages.
    let slowest = format!("fc=min,g:/{}", seat.others.len());
    let to = |receiver| channel(seat, medium, topic, receiver);
    match (medium, &seat.others[..]) {
        (Medium::Multicast(_), &[first, ..]) => {
            client.publish(&format!("{}|{slowest}", to(first)), stream(topic), work)
        }
        (Medium::Ipc, &[first, ..]) | (Medium::Unicast, &[first]) => {
            client.publish(&to(first), stream(topic), work)
        }
        // Multi-destination cast: one log, sent to each receiver in turn.
        (_, receivers) => {
            let channel = format!("aeron:udp?control-mode=manual|{slowest}");
            let publication = client.publish(&channel, stream(topic), &mut work)?;
            for &receiver in receivers {
                client.add_destination(&publication, &to(receiver), &mut work)?;
            }
            Ok(publication)
        }
    }
}

impl Transport for Aeron {
    #[inline]
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        let publication = self.publication.as_mut().context("this role does not send")?;
        if self.fits_a_frame {
            while !publication.try_claim(&self.prepared, stamp)? {
                self.agents.run_or_yield()?;
            }
        } else {
            stamp.write(&mut self.prepared);
            while !publication.offer(&self.prepared)? {
                self.agents.run_or_yield()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        // The others go on to receive, which runs the driver for what is left.
        while self.agents.run()? && self.role == Role::Source {}
        Ok(())
    }

    fn receive(&mut self, _may_wait: bool, each: impl FnMut(Stamp, usize)) -> Result<()> {
        let subscription = self.subscription.as_mut().context("this role does not receive")?;
        let worked = self.agents.run()?;
        if !subscription.poll(each)? && !worked {
            self.agents.idle()?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.meeting.gather_while(|| self.agents.run_or_yield())
    }
}

/// The work that Aeron would otherwise give threads of its own.
struct Agents {
    driver: Option<Driver>,
    client: Client,
    driver_is_urgent: bool,
    crowded: bool,
    turn: u32,
}

impl Agents {
    /// One duty cycle. Says whether the driver found work.
    fn run(&mut self) -> Result<bool> {
        self.turn = (self.turn + 1) % SELDOM;
        if self.turn == 0 {
            self.client.work()?;
        }
        match &mut self.driver {
            Some(driver) if self.driver_is_urgent || self.turn == 0 => driver.work(),
            _ => Ok(false),
        }
    }

    fn run_or_yield(&mut self) -> Result<()> {
        if !self.run()? {
            self.idle()?;
        }
        Ok(())
    }

    fn run_all(&mut self) -> Result<()> {
        self.driver.as_mut().map(Driver::work).transpose()?;
        self.client.work()
    }

    fn idle(&self) -> Result<()> {
        if self.crowded {
            // Cycles are now so far apart that the client could miss its keep-alive.
            self.client.work()?;
            yield_now();
        }
        Ok(())
    }
}

/// A driver's files.
struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
