//! Each parser, for any bytes at all, with what must hold of its result; and sound input to start from.

use zerocopy::IntoBytes;

use crate::control::{Accept, Content, Control, Offer, PathState, Status, Uptake};
use crate::frame::{Data, DatagramHeader, FRAME_HEADER, Frame, Frames};
use crate::handshake::Greeting;
use crate::record::{self, Header, Label};
use crate::report::Row;
use crate::*;

/// One of each.
pub(crate) fn controls() -> Vec<Control> {
    let (stream, subscription, node) = (StreamId(1), SubscriptionId(2), NodeId(3));
    let (address, group) = (([10, 0, 0, 4], 5).into(), [239, 0, 0, 6].into());
    let (name, topic) = (Name::lossy("n"), Pattern::new("a.b").expect("it is sound").prefix());
    let (start, tag) = (Position { offset: 32, sequence: 1 }, TypeTag::new("T", "l", "{a:u8,}"));
    let status = Status { stream, received: 16, limit: 70, skipped: 0, answers_probe: true };
    let wish = Wish {
        tag: tag.clone(),
        older: [7].into(),
        role: Role::Queue(name.clone()),
        wants_history: true,
    };
    let interest =
        Interest { pattern: Pattern::new("a.*").expect("it is sound"), wish: wish.into() };
    let content = Content::Live { history: Some(0) };
    vec![
        Control::Announce { address },
        Control::Beacon { group },
        Control::Hello { name: name.clone(), address },
        Control::Goodbye,
        Control::Ping { stamp: 300 },
        Control::Pong { stamp: 300 },
        Control::AskPeers,
        Control::Peer { node, address },
        Control::Subscribe { subscription, interest },
        Control::Unsubscribe { subscription },
        Control::AllSubscribed,
        Control::Offer(
            Offer {
                stream,
                subscription,
                start,
                topic: topic.clone(),
                type_name: name,
                fingerprint: 8,
                content,
            }
            .into(),
        ),
        Control::Mismatch { subscription, topic, published: tag.into() },
        Control::AllOffered,
        Control::Accept(
            Accept { subscription, status, uptake: Uptake::Resumed, history_until: Some(start) }
                .into(),
        ),
        Control::Decline { stream },
        Control::Withdraw { stream, end: Some(start) },
        Control::Lapsed { stream },
        Control::AskTaken { stream, until: 9 },
        Control::Taken { stream, taken: 9 },
        Control::Status(status),
        Control::Repair { stream, start: 16, end: 48 },
        Control::Gone { stream, resume: start },
        Control::Path { group, state: PathState::Silent },
        Control::Heard { group, capacity: 10 },
        Control::Exposed {
            stream,
            offset: 16,
            at: RemoteBytes { address: 11, len: 32, key: 12 },
            is_repair: true,
        },
        Control::WasRead,
        Control::AskReport { survey: 13, section: 2, from: Some(14) },
        Control::Row { survey: 13, row: vec![9, 2] },
        Control::EndOfPage { survey: 13, next: None },
        Control::Sounding { to: node, is_full_size: true },
        Control::Left { stream, subscription, taken: 3 },
    ]
}

pub(crate) fn frame_of(control: &Control) -> Vec<u8> {
    let mut frame = Vec::new();
    control.write(&mut frame);
    frame
}

/// The body of one control frame of each kind.
pub fn control_samples() -> Vec<Vec<u8>> {
    controls().iter().map(|control| frame_of(control).split_off(FRAME_HEADER)).collect()
}

pub fn frame_samples() -> Vec<Vec<u8>> {
    let data = Data { stream: StreamId(1), offset: 16, flags: 1, place: 0..16 };
    let others = [
        [data.header().as_bytes(), &[0; 16]].concat(),
        Greeting::new(1, NodeId(2)).to(None, LinkId(3)),
    ];
    controls().iter().map(frame_of).chain(others).collect()
}

pub fn frames(bytes: &[u8]) {
    let (greeting, header) = (Greeting::new(1, NodeId(1)), DatagramHeader::new(1, NodeId(1)));
    let _ = (
        greeting.check(bytes),
        Greeting::refusal_in(bytes),
        header.sender_of(bytes),
        header.has_other_key(bytes),
    );
    let frames = Frames { bytes, place: 0..bytes.len() };
    if let Some(data) = frames.clone().only_data() {
        assert!(frames.clone().eq([Ok(Frame::Data(data))]));
    }
    for frame in frames.flatten() {
        match frame {
            Frame::Data(data) => {
                assert!(data.place.end <= bytes.len() && data.end() >= data.offset)
            }
            Frame::Control(body) => {
                let Ok(Some(control)) = Control::read(body) else { continue };
                assert_eq!(
                    Control::read(&frame_of(&control)[FRAME_HEADER..]),
                    Ok(Some(control.clone()))
                );
                if let Control::Row { row, .. } = control {
                    let _ = postcard::from_bytes::<Row>(&row);
                }
            }
            Frame::Unknown => {}
        }
    }
}

pub fn record_samples() -> Vec<Vec<u8>> {
    let record = |label: Label<'_>| {
        let (header, mut record) = (label.header(3), vec![b'x'; 80]);
        label.write(&mut record[record::HEADER..][..header.label_size()]);
        header.enclose(&mut record);
        record[..header.size()].to_vec()
    };
    vec![
        record(Label { key: b"key", time: Some(1) }),
        record(Label::default()).repeat(20),
        record::marker(record::GAP, 5).into(),
    ]
}

pub fn records(bytes: &[u8]) {
    let (size, count) = record::whole_messages(bytes, record::MAX_MESSAGE);
    let sizes: Vec<_> = record::messages(bytes).map(<[u8]>::len).collect();
    assert_eq!((size, count), (sizes.iter().sum(), sizes.len() as u64));
    for record in record::messages(bytes) {
        let unpadded = &record[..record::HEADER + Header::read(record).map_or(0, |it| it.len)];
        let key = Label::of(unpadded).map_or(0, |label| label.key.len());
        assert!(key + record::message_of(unpadded).len() <= unpadded.len());
    }
}

pub fn name_samples() -> Vec<Vec<u8>> {
    [
        "a.*.c\0a.b.c",
        "a.>\0a.é",
        "{a:u8,b:Vec<{c:u8,}>,}\0{a:u8,b:Vec<{c:u16,}>,}",
        "{|A{}|B(u8,)}\0{|A{}}",
    ]
    .map(Into::into)
    .into()
}

/// Two texts, with a zero between them.
pub fn names(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (first, second) = text.split_once('\0').unwrap_or((&text, ""));
    assert!(Name::new(&Name::lossy(first)).is_ok());
    let [ours, theirs] = [first, second].map(|it| TypeTag::new("T", "", it));
    let shown = [
        ours.first_difference(&theirs).map(|it| it.to_string()),
        Topic::new(first).err().map(|it| it.to_string()),
    ];
    assert!(!shown.iter().flatten().any(|it| it.contains(char::is_control)));
    if let (Ok(pattern), Ok(topic), Ok(exact)) =
        (Pattern::new(first), Topic::new(second), Pattern::new(second))
    {
        let matches = pattern.matches(&topic);
        assert_eq!(matches, pattern.shape().pattern_for(&topic).as_ref() == Some(&pattern));
        assert!(!matches || (topic.starts_with(&*pattern.prefix()) && pattern.overlaps(&exact)));
    }
}
