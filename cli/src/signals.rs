//! Ending at a signal.

use std::process::{ExitCode, exit};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::thread;
use std::time::Duration;

use fabricast::Broker;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::tell;

/// How long a command may take to print what it has.
const LAST_WORDS: Duration = Duration::from_secs(2);

static STATUS: OnceLock<u8> = OnceLock::new();
static ENDS_BY_ITSELF: AtomicBool = AtomicBool::new(false);

pub fn catch() -> std::io::Result<Signals> {
    Signals::new([SIGINT, SIGTERM, SIGHUP])
}

/// For a command that runs until a signal, and looks for one itself. If it is stuck, a
/// second signal or a few seconds end the process.
pub struct Interruption(Arc<AtomicBool>);

impl Interruption {
    pub fn catch() -> std::io::Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        let (mut signals, raised) = (catch()?, flag.clone());
        thread::spawn(move || {
            let mut signals = signals.forever();
            let status = 128 + signals.next().unwrap_or(0);
            STATUS.get_or_init(|| status as u8);
            raised.store(true, Ordering::Relaxed);
            thread::spawn(move || {
                thread::sleep(2 * LAST_WORDS);
                exit(status)
            });
            signals.next();
            exit(status);
        });
        Ok(Self(flag))
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// The exit status for work that was cut short, if a signal has come.
pub fn status() -> Option<ExitCode> {
    STATUS.get().map(|&status| status.into())
}

/// From now on the ending is [`Ending::ByTheCommand`].
pub fn leave_the_end_to_us() {
    ENDS_BY_ITSELF.store(true, Ordering::Relaxed);
}

/// Says what was not delivered, once, whichever threads ask.
pub fn shut_down(broker: &Broker, timeout: Duration) {
    static DONE: Once = Once::new();
    DONE.call_once(|| broker.shutdown_blocking(timeout).unwrap_or_else(tell));
}

/// How the process ends once a signal has stopped its broker.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    AtOnce,
    /// It notices, prints what it has, and chooses its own exit status.
    ByTheCommand,
}

/// Without a goodbye, peers would wait out their timeout. A second signal ends the process at once.
pub fn say_goodbye_on(mut signals: Signals, broker: Broker, timeout: Duration, ending: Ending) {
    thread::spawn(move || {
        let mut signals = signals.forever();
        let Some(signal) = signals.next() else { return };
        let status = i32::from(*STATUS.get_or_init(|| 128 + signal as u8));
        thread::spawn(move || {
            shut_down(&broker, timeout);
            if ending == Ending::ByTheCommand || ENDS_BY_ITSELF.load(Ordering::Relaxed) {
                thread::sleep(LAST_WORDS);
                // Standard error may be stuck too.
                thread::spawn(|| tell("the output is stuck, so some messages were not written"));
                thread::sleep(LAST_WORDS / 20);
            }
            exit(status);
        });
        signals.next();
        exit(status);
    });
}
