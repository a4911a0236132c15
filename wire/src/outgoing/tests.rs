use std::ops::Range;
use std::time::Duration;

use super::log::{Cursor, Long};
use super::*;
use crate::control::{Accept, Status, Uptake};
use crate::record::{self, Header, MESSAGE};
use crate::{Name, Role, StreamId, SubscriptionId};

impl Payload for &'static [u8] {
    fn slice(&self, range: Range<usize>) -> Self {
        &self[range]
    }

    fn extend(&mut self, _: &Self) -> bool {
        false
    }
}

/// Records of these sizes.
fn records(sizes: &[usize]) -> &'static [u8] {
    let mut all = Vec::new();
    for size in sizes {
        let mut room = vec![0; size + record::OVERHEAD];
        Header { len: size - record::HEADER, kind: MESSAGE }.enclose(&mut room);
        all.extend(&room[..*size]);
    }
    all.leak()
}

fn frames(sizes: &[usize], limit: u64, room: usize, long: Long<'_>) -> Vec<usize> {
    let (mut log, mut cursor) = (Log::new(), Cursor::default());
    log.append(records(sizes), sizes.len() as u64);
    std::iter::from_fn(|| Some(log.cut(&mut cursor, limit, room, long)?.1.len())).collect()
}

#[test]
fn a_record_is_cut_only_if_no_frame_could_hold_it() {
    assert_eq!(frames(&[32; 25], u64::MAX, 640, None), [640, 160]);
    assert_eq!(frames(&[32, 96, 32], u64::MAX, 112, None), [32, 96, 32]);
    assert_eq!(frames(&[32, 176, 32], u64::MAX, 112, None), [112, 96, 32]);
}

#[test]
fn a_long_record_goes_by_itself_in_equal_pieces() {
    let long = Some(&(160..=400));
    assert_eq!(frames(&[32, 400, 32], u64::MAX, 112, long), [32, 400, 32]);
    assert_eq!(frames(&[32, 816, 160], u64::MAX, 112, long), [32, 272, 272, 272, 160]);
    assert_eq!(frames(&[32, 144, 144], u64::MAX, 112, long), [112, 112, 96]);
}

#[test]
fn a_record_that_starts_before_the_limit_goes_whole_and_the_next_waits() {
    assert_eq!(frames(&[32; 25], 336, 640, None), [352]);
    assert_eq!(frames(&[32, 320, 32], 48, 112, None), [112, 112, 112, 16]);
    assert_eq!(frames(&[800, 800], 16, 112, Some(&(160..=400))), [400, 400]);
}

#[test]
fn what_was_offered_is_held_though_the_nodes_earlier_reader_has_it() {
    let (node, [first, second]) = (NodeId(1), [1, 2].map(SubscriptionId));
    let (topic, tag) = (Topic::new("a").unwrap(), TypeTag::new("", "", "").into());
    let mut outgoing = Outgoing::new(topic, tag, Ipv4Addr::BROADCAST, 1 << 20);
    let status = |received| {
        let stream = StreamId(0);
        Status { stream, received, limit: 1 << 20, skipped: 0, answers_probe: false }
    };
    let accept = |subscription, received| Accept {
        subscription,
        status: status(received),
        uptake: Uptake::New,
        history_until: None,
    };
    outgoing.add(node, &Name::lossy(""), first, &Role::Lossless);
    outgoing.accept(node, None, &accept(first, 0));
    let start = outgoing.add(node, &Name::lossy(""), second, &Role::Lossless);
    outgoing.log.append(records(&[32]), 1);
    outgoing.status(node, &status(32), Duration::ZERO);
    outgoing.release(Time::ZERO);

    outgoing.remove(node, first);
    outgoing.suspend(node);
    let resumption = outgoing.accept(node, None, &accept(second, start.offset));
    assert_eq!(resumption, Some(Resumption::Whole));
}
