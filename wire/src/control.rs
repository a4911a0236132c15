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
use crate::unicast::is_group_of_one;
use crate::{
    Interest, MAX_OLDER_TYPES, Name, NodeId, RemoteBytes, StreamId, SubscriptionId, Topic, TypeTag,
};

const VARIANTS: u32 = 32;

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
        interest: Interest,
    },
    Unsubscribe {
        subscription: SubscriptionId,
    },
    /// Subscriptions not named on this link so far are gone.
    AllSubscribed,
    Offer(Box<Offer>),
    Mismatch {
        subscription: SubscriptionId,
        topic: Topic,
        published: Box<TypeTag>,
    },
    /// Streams not offered on this link so far are gone.
    AllOffered,
    Accept(Box<Accept>),
    /// The node will not read this side stream.
    Decline {
        stream: StreamId,
    },
    /// The publisher has forgotten the stream. If it was closed, that is where it ended.
    Withdraw {
        stream: StreamId,
        end: Option<Position>,
    },

    /// The node is sent no more until it accepts the stream again, once it has room.
    Lapsed {
        stream: StreamId,
    },
    /// Say how far subscribers have taken the stream, whenever that changes, up to `until`.
    AskTaken {
        stream: StreamId,
        until: u64,
    },
    /// The next sequence to be taken or, of a queue member's share, how many have been.
    Taken {
        stream: StreamId,
        taken: u64,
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
        is_repair: bool,
    },
    /// One for each `Exposed`, in the same order.
    WasRead,

    /// For one page of a report. `from` is what ended the page before.
    AskReport {
        survey: u64,
        section: u8,
        from: Option<u64>,
    },
    Row {
        survey: u64,
        row: Vec<u8>,
    },
    /// With no `next`, the section is over.
    EndOfPage {
        survey: u64,
        next: Option<u64>,
    },
    /// On the discovery group, to learn whether that node hears this one.
    Sounding {
        to: NodeId,
        is_full_size: bool,
    },
    /// A subscriber that does not skip is leaving, and has taken all before this sequence.
    Left {
        stream: StreamId,
        subscription: SubscriptionId,
        taken: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub stream: StreamId,
    pub subscription: SubscriptionId,
    pub start: Position,
    pub topic: Topic,
    pub type_name: Name,
    pub fingerprint: u64,
    pub content: Content,
}

/// A side stream carries some of another's messages, under their own sequences, to one subscriber.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// With the first sequence of the history that may be asked for.
    Live {
        history: Option<u64>,
    },
    History {
        of: StreamId,
    },
    /// What one member of a queue group is dealt.
    Share {
        of: StreamId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accept {
    pub subscription: SubscriptionId,
    pub status: Status,
    pub uptake: Uptake,
    /// Asks for history, up to where the subscriber starts.
    pub history_until: Option<Position>,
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

impl Status {
    fn is_sound(&self) -> bool {
        is_offset(self.received) && self.limit < MAX_OFFSET
    }
}

fn is_position(position: &Position) -> bool {
    is_offset(position.offset) && position.sequence <= position.offset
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
    /// Makes `frame` a whole frame, padded.
    pub fn write(&self, frame: &mut Vec<u8>) {
        frame.resize(FRAME_HEADER, 0);
        *frame = postcard::to_extend(self, std::mem::take(frame)).expect("a vector grows");
        let header = FrameHeader::control(frame.len() - FRAME_HEADER);
        frame[..FRAME_HEADER].copy_from_slice(header.as_bytes());
        frame.resize(frame.len().next_multiple_of(ALIGN), 0);
    }

    fn is_sound(&self) -> bool {
        match self {
            Self::Subscribe { interest, .. } => {
                interest.wish.tag.is_sound() && interest.wish.older.len() <= MAX_OLDER_TYPES
            }
            Self::Mismatch { published, .. } => published.is_sound(),
            Self::Offer(offer) => is_position(&offer.start),
            Self::Gone { resume, .. } => is_position(resume),
            Self::Withdraw { end, .. } => end.iter().all(is_position),
            Self::Accept(accept) => accept.status.is_sound(),
            Self::Status(status) => status.is_sound(),
            Self::Repair { start, end, .. } => is_offset(*start) && is_offset(*end),
            Self::Exposed { offset, at, .. } => {
                is_offset(*offset) && at.len > 0 && is_offset(at.len.into())
            }
            Self::Path { group, .. } => group.is_multicast() || is_group_of_one(*group),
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
        let mut frame = Vec::new();
        control.write(&mut frame);
        frame.split_off(FRAME_HEADER)
    }

    #[test]
    fn the_longest_message_fits_the_smallest_packet() {
        let long = "t".repeat(99_999);
        let wish = crate::Wish {
            tag: TypeTag::new(&long, "", &long),
            older: [u64::MAX; MAX_OLDER_TYPES].into(),
            role: crate::Role::Queue(Name::lossy(&long)),
            wants_history: true,
        };
        let interest =
            Interest { pattern: crate::Pattern::new(&long[..255]).unwrap(), wish: wish.into() };
        let control = Control::Subscribe { subscription: SubscriptionId(u64::MAX), interest };
        assert!(body(&control).len() < 15 << 10);
        assert_eq!(Control::read(&body(&control)), Ok(Some(control)));
    }

    #[test]
    fn only_variants_after_the_last_are_skipped() {
        let kinds = crate::fuzzing::controls().into_iter().map(|it| u32::from(body(&it)[0]));
        assert!(kinds.eq(0..VARIANTS));
        let last = body(crate::fuzzing::controls().last().unwrap())[0];
        assert_eq!(u32::from(last) + 1, VARIANTS);
        assert_eq!(Control::read(&[last, 0]), Err(Malformed));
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
