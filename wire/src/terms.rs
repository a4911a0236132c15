//! What a publisher and a subscriber ask for, beyond a topic and a type.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Name, Pattern, TypeTag};

/// Older types that one subscriber may accept.
pub const MAX_OLDER_TYPES: usize = 16;

/// What a publisher keeps for subscribers that come late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum History {
    /// Its last so many messages.
    Messages(u64),
    /// Its last messages that fit in so many bytes. Each counts up to 23 more than its length.
    Bytes(usize),
    /// Its last message with each key. Those with none share the empty key.
    LastPerKey,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub history: Option<History>,
    pub max_hold: Option<Duration>,
    /// Nodes to which `max_hold` does not apply.
    pub always_wait_for: Vec<Name>,
    pub bytes_per_second: Option<f64>,
    pub messages_per_second: Option<f64>,
}

impl Terms {
    pub fn has_rate(&self) -> bool {
        self.bytes_per_second.or(self.messages_per_second).is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Lossless,
    /// It never holds a publisher back.
    Skipping,
    /// It skips, takes any type, and is not counted.
    Tap,
    /// It shares the messages with the other members of this queue group.
    Queue(Name),
}

impl Role {
    pub fn skips(&self) -> bool {
        matches!(self, Self::Skipping | Self::Tap)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interest {
    pub pattern: Pattern,
    pub wish: Arc<Wish>,
}

/// What a subscriber wants of the topics that it matches.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Wish {
    pub tag: TypeTag,
    /// The fingerprints of the other types that it accepts.
    pub older: Box<[u64]>,
    pub role: Role,
    pub wants_history: bool,
}

impl Wish {
    pub(crate) fn accepts(&self, fingerprint: u64) -> bool {
        self.tag.fingerprint == fingerprint
            || self.older.contains(&fingerprint)
            || self.role == Role::Tap
    }
}
