//! Keeps one registration with the subnet administrator for each trap that a listener wants.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use fabricast_wire::Name;

use super::trap::{self, ADMINISTRATION, REPORT, RESPONSE};
use super::umad::{Agent, Arrival};
use super::{CHANGED, Kind, Notification, Source, Trap, announce, board};

/// How soon a change of listeners is noticed.
const ROUND: Duration = Duration::from_millis(50);
const ANSWER_TIME: Duration = Duration::from_millis(500);
const TRIES: usize = 3;
const RETRY: Duration = Duration::from_secs(1);
/// The kernel logs an error for each attempt at reports that another process has.
const RETRY_IF_TAKEN: Duration = Duration::from_secs(3600);
/// A manager that restarts forgets registrations and tells nobody. Repeating one does no harm.
const RENEWAL: Duration = Duration::from_secs(5);

type Port = Option<(Name, u32)>;

fn wishes() -> (Port, BTreeSet<u16>) {
    let board = board();
    (board.active().find_map(|filter| filter.port.clone()), board.wanted_traps())
}

pub fn watch() {
    let (mut retry_at, mut listeners_made) = (Instant::now(), 0);
    while Source::Administrator.goes_on() {
        let (has_debts, made) = {
            let board = board();
            (!board.asked.is_subset(&board.wanted_traps()), board.made)
        };
        if std::mem::replace(&mut listeners_made, made) == made
            && !has_debts
            && Instant::now() < retry_at
        {
            std::thread::sleep(ROUND);
        } else if let Err(error) = serve() {
            retry_at = Instant::now()
                + if error.kind() == io::ErrorKind::AddrInUse { RETRY_IF_TAKEN } else { RETRY };
            Source::Administrator.set_error(Some(error.to_string()));
            let mut board = board();
            board.asked = &board.asked & &board.wanted_traps();
            board.registered.clear();
            CHANGED.notify_all();
        }
    }
}

/// Until nothing is wanted of this port.
fn serve() -> io::Result<()> {
    let (port, _) = wishes();
    let agent =
        Agent::open(port.as_ref().map(|it| (&*it.0, it.1)), (ADMINISTRATION, 2), Some(REPORT))?;
    let (mut session, mut renewed) = (Session { agent, transaction: 0 }, Instant::now());
    loop {
        let (wanted_port, wanted) = wishes();
        let wanted =
            if wanted_port.is_none() || wanted_port == port { wanted } else { BTreeSet::new() };
        let renews = renewed.elapsed() >= RENEWAL;
        if renews {
            renewed = Instant::now();
            session.agent.find_manager()?;
        }
        let unwanted = &board().asked - &wanted;
        for trap in unwanted {
            // It is refused if a restart has forgotten the registration.
            session.request(trap, false)?;
            board().registered.remove(&trap);
            board().asked.remove(&trap);
            CHANGED.notify_all();
        }
        for &trap in wanted.iter().filter(|it| renews || !board().registered.contains(it)) {
            board().asked.insert(trap);
            let status = session.request(trap, true)?;
            if status != 0 {
                return Err(io::Error::other(format!(
                    "the subnet administrator refuses trap {trap}, with status {status:#06x}"
                )));
            }
            Source::Administrator.set_error(None);
            let mut board = board();
            if board.registered.insert(trap) {
                board.tell(&Notification::Registered { trap });
            }
        }
        if wanted.is_empty() {
            return Ok(());
        }
        session.listen(ROUND)?;
    }
}

struct Session {
    agent: Agent,
    transaction: u32,
}

impl Session {
    /// Gives the status of the answer.
    fn request(&mut self, trap: u16, subscribe: bool) -> io::Result<u16> {
        self.transaction = self.transaction.wrapping_add(1);
        let request = trap::inform_info(trap, subscribe, self.transaction);
        for _ in 0..TRIES {
            self.agent.send(&request, self.agent.port.managers_lid, 1, ANSWER_TIME)?;
            let sent = Instant::now();
            // The kernel refuses a repeat until it has given the request up.
            while sent.elapsed() < ANSWER_TIME + 2 * ROUND {
                if let Some((_, status)) = self.listen(ROUND)?.filter(|it| it.0 == self.transaction)
                {
                    return Ok(status);
                }
            }
        }
        Err(io::Error::other(
            "the subnet administrator does not answer; is a subnet manager running?",
        ))
    }

    /// Passes a report on, or gives an answer's transaction and status.
    fn listen(&self, timeout: Duration) -> io::Result<Option<(u32, u16)>> {
        let Some(Arrival::Datagram { from, mad }) = self.agent.receive(timeout)? else {
            return Ok(None);
        };
        if mad.get(3) != Some(&REPORT) {
            return Ok(trap::answer_in(&mad));
        }
        announce(Trap::read(&mad).map_or_else(
            || Notification::Error {
                of: Kind::Trap,
                reason: Name::lossy(&format!("LID {from} sent a malformed notice")),
            },
            Notification::Trap,
        ));
        let receipt = trap::mad_of(&[(0, &mad), (3, &[REPORT | RESPONSE])]);
        self.agent.send(&receipt, from, 1, Duration::ZERO).map(|()| None)
    }
}
