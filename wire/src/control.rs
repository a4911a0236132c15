//! Control messages: the bodies of control frames, in postcard's format.
//!
//! Variants and fields are only ever added at the end. A node skips a variant that it does not
//! know, and ignores fields after those that it does.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::frame::{FRAME_HEADER, FrameHeader, MAX_OFFSET, Malformed, is_offset};
use crate::id::Position;
use crate::record::ALIGN;
use crate::{Name, NodeId, RemoteBytes, StreamId, SubscriptionId, Topic, TypeTag};

/// Above the longest message: a topic, a name and a few numbers.
pub const MAX_FRAME: usize = 656;
const VARIANTS: u32 = 23;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Control {
    /// On the discovery group.
    Announce {
        address: SocketAddr,
    },
    /// In a datagram of full size, to learn who hears the group.
    Beacon {
        group: Ipv4Addr,
    },

    /// First on every link.
    Hello {
        name: Name,
        address: SocketAddr,
    },
    Goodbye,
    Ping {
        stamp: u64,
    },
    Pong {
        stamp: u64,
    },
    /// To a seed: tell me of your peers, now and later.
    AskPeers,
    Peer {
        node: NodeId,
        address: SocketAddr,
    },

    Subscribe {
        subscription: SubscriptionId,
        topic: Topic,
        tag: TypeTag,
    },
    Unsubscribe {
        subscription: SubscriptionId,
    },
    /// Subscriptions not named on this link so far are gone.
    AllSubscribed,
    Offer {
        stream: StreamId,
        subscription: SubscriptionId,
        start: Position,
    },
    Mismatch {
        subscription: SubscriptionId,
        published: TypeTag,
    },
    /// Streams not offered on this link so far are gone.
    AllOffered,
    Accept {
        subscription: SubscriptionId,
        status: Status,
        uptake: Uptake,
    },
    /// The publisher has forgotten the stream.
    Withdraw {
        stream: StreamId,
    },

    Status(Status),
    Repair {
        stream: StreamId,
        start: u64,
        end: u64,
    },
    /// What lies before `resume` is no longer held.
    Gone {
        stream: StreamId,
        resume: Position,
    },

    /// From a publisher's node: what it wants of the receiver on this group.
    Path {
        group: Ipv4Addr,
        state: PathState,
    },
    /// The answer to a beacon, with the bytes of datagrams that the receiver can have waiting.
    Heard {
        group: Ipv4Addr,
        capacity: u64,
    },

    /// In place of a long data frame: its bytes are to be read there.
    Exposed {
        stream: StreamId,
        offset: u64,
        at: RemoteBytes,
    },
    /// One for each `Exposed`, in the same order.
    WasRead,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub stream: StreamId,
    /// The node has all before this offset.
    pub received: u64,
    /// A record that starts before this offset may be sent, whole.
    pub limit: u64,
    /// The end of the last message that the node could not take, or 0.
    pub skipped: u64,
    pub answers_probe: bool,
}

/// What a node knew of a stream when it was offered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Uptake {
    New,
    /// It was reading the stream on an earlier link.
    Resumed,
    /// It is reading the stream on this link, for another subscription.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PathState {
    Wanted,
    /// Beacons go unanswered: join again.
    Silent,
    Unwanted,
}

impl Control {
    /// Gives a whole frame, padded, at the start of `zeros`, which has at least [`MAX_FRAME`] bytes.
    pub fn write<'a>(&self, zeros: &'a mut [u8]) -> &'a [u8] {
        let (header, body) = zeros.split_at_mut(FRAME_HEADER);
        let len = postcard::to_slice(self, body).expect("names have a bounded length").len();
        header.copy_from_slice(FrameHeader::control(len).as_bytes());
        &zeros[..(FRAME_HEADER + len).next_multiple_of(ALIGN)]
    }

    fn is_sound(&self) -> bool {
        match self {
            Self::Offer { start: position, .. } | Self::Gone { resume: position, .. } => {
                is_offset(position.offset) && position.sequence <= position.offset
            }
            Self::Accept { status, .. } | Self::Status(status) => {
                is_offset(status.received) && status.limit < MAX_OFFSET
            }
            Self::Repair { start, end, .. } => is_offset(*start) && is_offset(*end),
            Self::Exposed { offset, at, .. } => {
                is_offset(*offset) && at.len > 0 && is_offset(at.len.into())
            }
            Self::Path { group, .. } => group.is_multicast(),
            _ => true,
        }
    }

    /// `None` for a message of a later version.
    pub fn read(body: &[u8]) -> Result<Option<Self>, Malformed> {
        match postcard::from_bytes::<Self>(body) {
            Ok(control) if control.is_sound() => Ok(Some(control)),
            Err(_) if postcard::from_bytes(body).is_ok_and(|kind: u32| kind >= VARIANTS) => {
                Ok(None)
            }
            _ => Err(Malformed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(control: &Control) -> Vec<u8> {
        control.write(&mut [0; MAX_FRAME])[FRAME_HEADER..].to_vec()
    }

    #[test]
    fn the_longest_message_fits() {
        let tag = TypeTag { name: Name::lossy(&"t".repeat(999)), fingerprint: u64::MAX };
        let topic = Topic::new(&"q".repeat(255)).unwrap();
        let control = Control::Subscribe { subscription: SubscriptionId(u64::MAX), topic, tag };
        assert_eq!(Control::read(&body(&control)), Ok(Some(control)));
    }

    #[test]
    fn only_variants_after_the_last_are_skipped() {
        let last = body(&Control::WasRead)[0];
        assert_eq!(u32::from(last) + 1, VARIANTS);
        assert_eq!(Control::read(&[last - 1, 0]), Err(Malformed));
        assert_eq!(Control::read(&[last + 1, 0]), Ok(None));
    }

    #[test]
    fn a_name_with_a_control_character_is_malformed() {
        let address = "127.0.0.1:1".parse().unwrap();
        let mut hello = body(&Control::Hello { name: Name::lossy("a"), address });
        hello[2] = 0x1b;
        assert_eq!(Control::read(&hello), Err(Malformed));
    }
}
