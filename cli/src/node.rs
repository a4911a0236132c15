//! Runs a command on a broker, tells of that broker's events, and shuts it down.

use std::process::ExitCode;
use std::thread::{self, JoinHandle};

use anyhow::{Result, ensure};
use fabricast::{Broker, Config, Event};

use crate::signals::{self, Ending};
use crate::tell;

/// For a command that sends and exits. It fails if every node that was found refused this one.
pub fn send(config: Config, command: impl FnOnce(&Broker) -> Result<ExitCode>) -> Result<ExitCode> {
    let (status, is_shut_out) = run(config, Event::is_trouble, Ending::AtOnce, command)?;
    ensure!(!is_shut_out, "the only nodes that were found have another key or other settings");
    Ok(status)
}

/// For a command that runs until a signal. A refusal may be only a stranger's, and is no failure.
pub fn listen(
    config: Config,
    command: impl FnOnce(&Broker) -> Result<ExitCode>,
) -> Result<ExitCode> {
    run(config, |_| true, Ending::ByTheCommand, command).map(|(status, _)| status)
}

fn run(
    config: Config,
    is_told: fn(&Event) -> bool,
    ending: Ending,
    command: impl FnOnce(&Broker) -> Result<ExitCode>,
) -> Result<(ExitCode, bool)> {
    let (caught, timeout) = (signals::catch()?, config.shutdown_timeout());
    let broker = Broker::start(config)?;
    let reporter = report_events(&broker, is_told);
    signals::say_goodbye_on(caught, broker.clone(), timeout, ending);
    let outcome = command(&broker);
    signals::shut_down(&broker, timeout);
    let is_shut_out = reporter.join().unwrap_or(false);
    Ok((outcome?, is_shut_out))
}

/// The thread ends with whether other nodes refused this one, and none took it.
fn report_events(broker: &Broker, is_told: fn(&Event) -> bool) -> JoinHandle<bool> {
    let mut events = broker.events();
    thread::spawn(move || {
        let (mut was_refused, mut has_met) = (false, false);
        while let Some(event) = events.recv_blocking() {
            was_refused |= matches!(event, Event::OtherKey | Event::Refused { .. });
            has_met |= matches!(event, Event::PeerJoined { .. });
            if is_told(&event) {
                tell(event);
            }
        }
        was_refused && !has_met
    })
}
