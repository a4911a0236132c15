//! `mad join|leave|guid` makes a simulated InfiniBand port cause traps 66, 67 and 145.

use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fabricast_fabric::notifications::trap::{ADMINISTRATION, answer_in, mad_of};
use fabricast_fabric::notifications::umad::{Agent, Arrival};

/// Of the port `peer` in the test's subnet.
const LID: [u8; 2] = [0, 4];
const GID: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0x10, 5);
const GROUP: Ipv6Addr = Ipv6Addr::new(0xff12, 0x1234, 0, 0, 0, 0, 0, 1);
const PATIENCE: Duration = Duration::from_secs(30);

fn change_membership(method: u8, components: u64) -> Result<()> {
    let agent = Agent::open(None, (ADMINISTRATION, 2), None)?;
    let request = mad_of(&[
        (0, &[1, ADMINISTRATION, 2, method]),
        (15, &[1, 0, 0x38]),
        (48, &components.to_be_bytes()),
        (56, &GROUP.octets()),
        (72, &GID.octets()),
        (88, &[0, 0, 0, 1]),
        (96, &[0xff, 0xff]),
        (104, &[1]),
    ]);
    agent.send(&request, agent.port.managers_lid, 1, PATIENCE)?;
    let Some(Arrival::Datagram { mad, .. }) = agent.receive(PATIENCE)? else {
        bail!("there was no answer")
    };
    ensure!(matches!(answer_in(&mad), Some((_, 0))), "it was refused");
    Ok(())
}

fn tell_of_new_guid() -> Result<()> {
    let agent = Agent::open(None, (1, 1), None)?;
    let notice = mad_of(&[
        (0, &[1, 1, 1, 5]),
        (15, &[1, 0, 2]),
        (64, &[0x84, 0, 0, 1, 0, 145]),
        (70, &LID),
        (76, &LID),
        (87, &[42]),
    ]);
    agent.send(&notice, agent.port.managers_lid, 0, PATIENCE)?;
    agent.receive(Duration::from_secs(1)).map(drop).map_err(Into::into)
}

fn main() -> Result<()> {
    match &*std::env::args().nth(1).context("usage: mad join|leave|guid")? {
        "join" => change_membership(0x02, 0x130c7),
        "leave" => change_membership(0x15, 0x10003),
        _ => tell_of_new_guid(),
    }
}
