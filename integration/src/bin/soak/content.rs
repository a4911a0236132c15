//! What each stream holds follows from its id, so a reader can check every byte by itself.

use anyhow::{Context, Result, ensure};
use fabricast::Schema;
use rkyv::{Archive, Serialize};

/// Both how many keys a stream has, and how many messages its history holds.
pub const KEPT: u64 = 16;

#[derive(Archive, Serialize, Schema)]
pub struct Message {
    pub number: u64,
    pub body: Vec<u8>,
}

#[derive(Archive, Serialize, Schema)]
pub struct OlderMessage {
    pub count: u32,
    pub body: Vec<u8>,
}

/// One publisher's messages.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Plot {
    pub id: u64,
    pub count: u64,
}

impl Plot {
    pub fn topic(self, kind: &str) -> String {
        format!("soak.{kind}.{}.{}", self.id, self.count)
    }

    pub fn of(topic: &str) -> Result<Self> {
        let mut numbers = topic.split('.').skip(2).map(str::parse);
        let mut next = || numbers.next().context("the topic is too short");
        Ok(Self { id: next()??, count: next()?? })
    }

    /// Whether the stream has the feature with this number.
    pub fn has(self, feature: u32) -> bool {
        self.id >> feature & 1 == 1
    }

    /// Most are short. A few span datagrams, and fewer still would be read by RDMA.
    pub fn body(self, number: u64) -> Vec<u8> {
        let mut random =
            fastrand::Rng::with_seed(self.id ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let longest = match random.u32(..2000) {
            0 => 3 << 20,
            1..20 => 80 << 10,
            20..200 => 5000,
            _ => 200,
        };
        let mut body = vec![0; random.usize(..longest)];
        random.fill(&mut body);
        body
    }

    pub fn check(self, number: u64, message: &ArchivedMessage) -> Result<()> {
        ensure!(message.number == number, "{self:?}: {} came in place of {number}", message.number);
        ensure!(*message.body == *self.body(number), "{self:?}: {number} is corrupt");
        Ok(())
    }
}
