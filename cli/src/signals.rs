//! Ending at a signal.

use std::process::{ExitCode, exit};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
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

const ENDINGS: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];

pub fn catch() -> std::io::Result<Signals> {
    Signals::new(ENDINGS)
}

/// For a command that runs until a signal, and looks for one itself. A second ends the process.
pub struct Interruption(Arc<AtomicBool>);

impl Interruption {
    pub fn catch() -> std::io::Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        for signal in ENDINGS {
            signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, flag.clone())?;
            signal_hook::flag::register(signal, flag.clone())?;
        }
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

/// From now on, the command notices when the broker stops, and chooses its own exit status.
pub fn leave_the_end_to_us() {
    ENDS_BY_ITSELF.store(true, Ordering::Relaxed);
}

/// Without a goodbye, peers would wait out their timeout. A second signal ends the process at once.
pub fn say_goodbye_on(mut signals: Signals, broker: Broker, ends_by_itself: bool) {
    thread::spawn(move || {
        let mut signals = signals.forever();
        let Some(signal) = signals.next() else { return };
        let status = i32::from(*STATUS.get_or_init(|| 128 + signal as u8));
        thread::spawn(move || {
            broker.shutdown_blocking();
            if ends_by_itself || ENDS_BY_ITSELF.load(Ordering::Relaxed) {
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
