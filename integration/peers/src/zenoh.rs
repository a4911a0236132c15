//! Zenoh over TCP, from peer to peer with no router.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Error, Result, ensure};
use fabricast_workload::{Role, Seat, Stamp, Transport};
use zenoh::pubsub::Publisher;
use zenoh::qos::CongestionControl;
use zenoh::sample::{Locality, Sample};
use zenoh::{Config, Session, Wait};

use crate::meeting::{nap, wait_for};
use crate::{Meeting, Topic, is_timed, leads};

const PORT: u16 = 7447;
/// The low-latency transport cannot split a message, so it must fit in a batch.
const LOW_LATENCY_BYTES: usize = 32 << 10;
/// Above this many messages a second, a system call for each makes a queue, and batches are faster.
const SINGLE_RATE: f64 = 10_000.0;

pub struct Zenoh {
    role: Role,
    publisher: Option<Arc<Publisher<'static>>>,
    arrivals: mpsc::Receiver<(Stamp, usize)>,
    prepared: Vec<u8>,
    meeting: Meeting,
    _session: Session,
}

impl Zenoh {
    pub fn connect(seat: &Seat) -> Result<Self> {
        let (meeting, role) = (Meeting::join(seat)?, seat.plan.role);
        ensure!(role != Role::Echo || meeting.alike == 1, "Zenoh is measured with one echo");
        ensure!(seat.others.len() <= 64, "Zenoh is measured with up to 64 processes of a role");
        // Those who listen open first, so that nobody has to try again.
        if leads(role) {
            meeting.gather()?;
        }
        let session = zenoh::open(config(seat)?).wait().map_err(Error::from_boxed)?;
        if !leads(role) {
            meeting.gather()?;
        }

        let publisher = Topic::sent_by(role).map(|topic| {
            let publisher = session
                .declare_publisher(topic.name())
                .congestion_control(CongestionControl::Block)
                .allowed_destination(Locality::Remote)
                .express(sends_singly(seat));
            publisher.wait().map(Arc::new).map_err(Error::from_boxed)
        });
        let publisher = publisher.transpose()?;

        let (greeters, (arrived, arrivals)) = (Arc::new(AtomicU64::new(0)), mpsc::channel());
        if let Some(topic) = Topic::received_by(role) {
            let (greeters, echo) = (greeters.clone(), publisher.clone());
            let echo = echo.filter(|_| role == Role::Echo);
            let on_sample = move |sample: Sample| {
                let payload = sample.payload();
                let mut start = [0; Stamp::SIZE];
                if std::io::Read::read_exact(&mut payload.reader(), &mut start).is_err() {
                    greeters.fetch_or(1 << payload.to_bytes()[0], Relaxed);
                    return;
                }
                // As in Zenoh's own benchmark, an echo answers without waking another thread.
                if let Some(echo) = &echo {
                    echo.put(payload.clone()).wait().expect("cannot answer");
                }
                let _ = arrived.send((Stamp::read(&start), payload.len()));
            };
            let subscriber = session.declare_subscriber(topic.name()).callback(on_sample);
            subscriber.background().wait().map_err(Error::from_boxed)?;
        }

        // A publisher cannot count its subscribers, so it greets them until all have heard it.
        let greet = || match &publisher {
            Some(publisher) => publisher.put([seat.plan.index]).wait().map_err(Error::from_boxed),
            None => Ok(()),
        };
        let expected = Topic::received_by(role).map_or(0, |_| seat.others.len() as u32);
        wait_for("Zenoh's publishers", || {
            greet().map(|()| (greeters.load(Relaxed).count_ones() == expected).then_some(()))
        })?;
        meeting.gather_while(|| greet().and_then(|()| nap()))?;
        let prepared = vec![1; seat.plan.size];
        Ok(Self { role, publisher, arrivals, prepared, meeting, _session: session })
    }
}

fn sends_singly(seat: &Seat) -> bool {
    is_timed(seat.plan.role) && seat.plan.rate.is_none_or(|rate| rate <= SINGLE_RATE)
}

fn config(seat: &Seat) -> Result<Config> {
    let endpoints =
        |hosts: &[_]| -> Vec<_> { hosts.iter().map(|host| format!("tcp/{host}:{PORT}")).collect() };
    let (listen, connect) = match leads(seat.plan.role) {
        true => (Vec::new(), endpoints(&seat.others)),
        false => (endpoints(&[seat.address]), Vec::new()),
    };
    let low_latency = sends_singly(seat) && seat.plan.size <= LOW_LATENCY_BYTES;
    let qos = !low_latency;
    let text = format!(
        "{{
            mode: 'peer',
            listen: {{ endpoints: {listen:?} }},
            connect: {{ endpoints: {connect:?} }},
            scouting: {{ delay: 0, multicast: {{ enabled: false }}, gossip: {{ enabled: false }} }},
            transport: {{
                unicast: {{ lowlatency: {low_latency}, qos: {{ enabled: {qos} }} }},
                link: {{ tx: {{ queue: {{ size: {{ data: 16 }} }} }} }},
            }},
        }}"
    );
    Config::from_json5(&text).map_err(Error::from_boxed)
}

impl Transport for Zenoh {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        // An echo's callback has answered already.
        if self.role == Role::Echo {
            return Ok(());
        }
        stamp.write(&mut self.prepared);
        let publisher = self.publisher.as_ref().context("this role does not send")?;
        publisher.put(&self.prepared[..]).wait().map_err(Error::from_boxed)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn receive(&mut self, may_wait: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        match (may_wait, self.role) {
            // The caller spins, and Zenoh's threads need its core.
            (false, _) => std::thread::yield_now(),
            (true, Role::Ping) => self.arrivals.recv().map(|(stamp, size)| each(stamp, size))?,
            // The others only keep count, which is not worth a wake-up for each message.
            (true, _) => std::thread::sleep(std::time::Duration::from_millis(1)),
        }
        self.arrivals.try_iter().for_each(|(stamp, size)| each(stamp, size));
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.meeting.gather()
    }
}
