//! `crowd ADDRESS GROUP` attaches QPs to a group until the device takes no more, and holds them.

use std::future::{pending, poll_fn};

use anyhow::{Context, Result};
use fabricast_fabric::memory::Pool;
use fabricast_fabric::{EventKind, Membership, Token};

fn main() -> Result<()> {
    let argument = |index| std::env::args().nth(index).context("usage: crowd ADDRESS GROUP");
    let (address, group) = (argument(1)?.parse()?, argument(2)?.parse()?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let fabric = fabricast_fabric::verbs(address, Default::default())?;
        let device = fabric.open(Token(0), &Pool::new(Pool::MIN_SIZE, Default::default())?)?;
        let mut members = Vec::new();
        for token in 1..1000 {
            let member = device.multicast(Token(token))?;
            member.join(group, Membership::Full)?;
            if !matches!(poll_fn(|cx| fabric.poll_event(cx)).await.kind, EventKind::Joined { .. }) {
                break;
            }
            members.push(member);
        }
        println!("the group is full with {} QPs", members.len());
        pending().await
    })
}
