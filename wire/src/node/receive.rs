//! The way up: from packets and datagrams to the handler of each frame.

use std::ops::Range;
use std::time::Duration;

use super::{Node, Question, ToSelf};
use crate::control::Control;
use crate::frame::{ACKNOWLEDGE, DATAGRAM_HEADER, Data, Frame, Frames, Malformed, PROBE, REPAIR};
use crate::{Event, Fault, LinkId, Memory, NodeId, Output, Piece, Source, Subscribers, Time};

/// Under a flood of datagrams, questions are answered after this many turns, or this many pile up.
const LONGEST_DEFERRAL: u32 = 512;
const MAX_QUESTIONS: usize = 4096;
const OTHER_KEY_ANSWER: Duration = Duration::from_millis(100);
const OTHER_KEY_QUIET: Duration = Duration::from_secs(600);

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    #[inline(never)]
    pub fn receive_packet(&mut self, link: LinkId, packet: &M::Bytes) {
        let data = Frames { bytes: packet, place: 0..packet.len() }.only_data();
        match (self.mesh.peer_on(link), data) {
            (Some(node), Some(data)) => self.receive_from_link(node, &data, Some(packet)),
            _ => self.receive_frames(link, packet),
        }
    }

    #[inline(never)]
    fn receive_frames(&mut self, link: LinkId, packet: &M::Bytes) {
        let sender = self.mesh.peer_on(link).or_else(|| self.mesh.first_packet(link, self.now));
        self.act_on_notices();
        if sender.is_some_and(|node| self.read_packet(node, packet).is_err()) {
            self.mesh.fail(link, Fault::Protocol, self.now);
        }
        self.act_on_notices();
    }

    fn read_packet(&mut self, node: NodeId, packet: &M::Bytes) -> Result<(), Malformed> {
        for frame in (Frames { bytes: packet, place: 0..packet.len() }) {
            match frame? {
                Frame::Data(data) => self.receive_from_link(node, &data, Some(packet)),
                Frame::Control(body) => match Control::read(body)? {
                    Some(Control::Goodbye) => {
                        self.mesh.goodbye(node, self.now);
                        break;
                    }
                    Some(Control::Hello { name, address }) => {
                        self.mesh.hello(node, name, address, self.now);
                    }
                    Some(_) if !self.mesh.has_greeted(node) => return Err(Malformed),
                    Some(control) => self.receive_control(node, control)?,
                    None => {}
                },
                Frame::Unknown => {}
            }
        }
        Ok(())
    }

    /// The bytes start 8 past a 16-byte boundary, as those in a frame do.
    pub fn receive_read(&mut self, link: LinkId, piece: Piece, bytes: &M::Bytes) {
        let Some(node) = self.mesh.peer_on(link) else { return };
        let Piece { stream, offset, is_last, is_repair } = piece;
        let flags = (u8::from(is_last) * ACKNOWLEDGE) | (u8::from(is_repair) * REPAIR);
        self.receive_from_link(
            node,
            &Data { stream, offset, flags, place: 0..bytes.len() },
            Some(bytes),
        );
        if is_last {
            self.mesh.send(node, Control::WasRead);
        }
    }

    /// The datagram lies at `place` in `bytes`.
    #[inline(never)]
    pub fn receive_datagram(&mut self, bytes: &M::Bytes, place: Range<usize>) {
        let frames = Frames { bytes, place: place.start + DATAGRAM_HEADER..place.end };
        let datagram = &bytes[place];
        match (self.header.sender_of(datagram), frames.clone().only_data()) {
            (Some(node), _) if node == self.settings.node => {}
            (Some(node), Some(data)) => self.receive_data(node, &data, Some(bytes)),
            (Some(node), None) if self.read_datagram(node, frames, bytes).is_ok() => {}
            _ => self.count_stray(datagram),
        }
    }

    /// A node with another key is answered soon, so that its user is told too.
    #[cold]
    #[inline(never)]
    fn count_stray(&mut self, datagram: &[u8]) {
        self.stats.stray_datagrams += 1;
        if !self.header.has_other_key(datagram) {
            return;
        } else if self.announce_at != Time::NEVER {
            self.announce_at = self.announce_at.min(self.now + OTHER_KEY_ANSWER);
        }
        if self.other_key_quiet_until <= self.now {
            self.other_key_quiet_until = self.now + OTHER_KEY_QUIET;
            self.outputs.push_back(Event::OtherKey.into());
        }
    }

    #[inline(never)]
    fn read_datagram(
        &mut self,
        node: NodeId,
        frames: Frames<'_>,
        bytes: &M::Bytes,
    ) -> Result<(), Malformed> {
        for frame in frames {
            match frame? {
                Frame::Data(data) => self.receive_data(node, &data, Some(bytes)),
                Frame::Control(body) => match Control::read(body)? {
                    Some(Control::Announce { address }) => {
                        self.discovery_heard = self.now;
                        self.mesh.hear_of(node, address, self.now);
                    }
                    Some(Control::Beacon { group }) => self.groups.beacon(node, group),
                    Some(Control::Sounding { to, is_full_size }) if to == self.settings.node => {
                        self.mesh.hear_sounding(node, is_full_size);
                    }
                    Some(Control::Sounding { .. }) => {}
                    Some(_) => return Err(Malformed),
                    None => {}
                },
                Frame::Unknown => {}
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn receive_from_self(&mut self) {
        if !self.to_self.is_empty() {
            self.receive_all_from_self();
        }
    }

    #[inline(never)]
    fn receive_all_from_self(&mut self) {
        while let Some(next) = self.to_self.pop_front() {
            let node = self.settings.node;
            match next {
                ToSelf::Data(data, bytes) => self.receive_from_link(node, &data, bytes.as_ref()),
                ToSelf::Control(Control::Offer(offer)) => {
                    let (stream, subscription) = (offer.stream, offer.subscription);
                    // Past the limit on readings, a match that stayed would hold the stream back.
                    if !self.offered(node, *offer) {
                        self.sides
                            .of_subscription(node, subscription)
                            .contains(&stream)
                            .then(|| self.drop_side(stream));
                        self.unmatch(stream, node, subscription);
                    }
                }
                ToSelf::Control(control) => drop(self.receive_control(node, control)),
            }
        }
    }

    #[inline(always)]
    fn receive_from_link(&mut self, node: NodeId, data: &Data, bytes: Option<&M::Bytes>) {
        if data.flags & (PROBE | REPAIR) == 0 {
            return self.receive_data(node, data, bytes);
        }
        self.receive_probe_or_repair(Source { node, stream: data.stream }, data.clone(), bytes);
    }

    #[inline(never)]
    fn receive_probe_or_repair(&mut self, source: Source, data: Data, bytes: Option<&M::Bytes>) {
        if data.flags & PROBE != 0 {
            self.defer(Question::Probe { source, sent: data.offset });
        } else if let Some(incoming) = self.incoming.find(source) {
            incoming.receive_repair(&data, bytes, &mut self.memory, &mut self.subscribers);
            incoming.list_news(&mut self.news);
        }
    }

    #[inline(always)]
    fn receive_data(&mut self, node: NodeId, data: &Data, bytes: Option<&M::Bytes>) {
        // Other topics share the group.
        let Some(incoming) = self.incoming.find(Source { node, stream: data.stream }) else {
            return;
        };
        incoming.receive(data, bytes, &mut self.memory, &mut self.subscribers);
        incoming.list_news(&mut self.news);
    }

    #[inline(never)]
    pub(super) fn receive_control(
        &mut self,
        node: NodeId,
        control: Control,
    ) -> Result<(), Malformed> {
        let source = |stream| Source { node, stream };
        match control {
            Control::Status(status) => self.status(node, &status),
            Control::Repair { stream, start, end } => self.repair(node, stream, start..end),
            Control::Gone { stream, resume } => self.gone(source(stream), resume),
            Control::Lapsed { stream } => self.lapsed(source(stream)),
            Control::AskTaken { stream, until } => self.asked_taken(source(stream), until),
            Control::Taken { stream, taken } => self.taken(node, stream, taken),

            Control::Left { stream, subscription, taken } => {
                self.left(stream, node, subscription, taken)
            }
            Control::Exposed { stream, offset, at: from, is_repair } => {
                let (link, piece) =
                    (self.mesh.link_to(node), Piece { stream, offset, is_last: false, is_repair });
                self.outputs.extend(link.map(|link| Output::Read { link, piece, from }));
            }
            Control::WasRead => {
                self.outputs.extend(self.mesh.link_to(node).map(|link| Output::WasRead { link }));
            }

            Control::Ping { stamp } => self.defer(Question::Ping { node, stamp }),
            Control::Pong { stamp } => {
                if let Some(pinged) = self.mesh.pong(node, stamp, self.now) {
                    self.groups.alive(node, pinged, self.now);
                }
            }
            Control::AskPeers => self.mesh.ask_peers(node),
            Control::Peer { node, address } => self.mesh.hear_of(node, address, self.now),

            Control::Subscribe { subscription, interest } => {
                let added = self.add_subscriber(node, subscription, interest);
                added.then_some(()).ok_or(Malformed)?;
            }
            Control::Unsubscribe { subscription } => self.remove_subscriber(node, subscription),
            Control::AllSubscribed => {
                self.sweep_subscribers(node);
                self.mesh.mark_synced(node);
                self.mesh.send(node, Control::AllOffered);
            }
            Control::Offer(offer) => self.offered(node, *offer).then_some(()).ok_or(Malformed)?,
            Control::Mismatch { subscription, topic, published } => {
                self.mismatched(node, subscription, topic, *published);
            }
            Control::AllOffered => self.sweep_publishers(node),
            Control::Accept(accept) => self.accepted(node, &accept),
            Control::Decline { stream } => self.replace_side(stream, node),
            Control::Withdraw { stream, end } => self.withdrawn(source(stream), end),

            Control::Path { group, .. } if group == self.settings.discovery_group => {}
            Control::Path { group, state } => self.groups.asked(node, group, state, self.now),
            Control::Heard { group, capacity } => {
                self.groups.heard(node, group, capacity, self.now)
            }

            Control::AskReport { survey, section, from } => self.asked(node, survey, section, from),
            Control::Row { survey, row } => self.take_row(node, survey, &row),
            Control::EndOfPage { survey, next } => self.turn_page(node, survey, next),

            Control::Announce { .. }
            | Control::Sounding { .. }
            | Control::Beacon { .. }
            | Control::Hello { .. }
            | Control::Goodbye => return Err(Malformed),
        }
        Ok(())
    }

    #[inline(never)]
    fn defer(&mut self, question: Question) {
        self.questions.push(question);
        if self.questions.len() >= MAX_QUESTIONS {
            self.answer_questions();
        }
    }

    #[inline]
    pub(super) fn answer_if_caught_up(&mut self, datagrams_waiting: bool) {
        if !self.questions.is_empty() {
            self.turns_questions_waited += 1;
            if !datagrams_waiting || self.turns_questions_waited >= LONGEST_DEFERRAL {
                self.answer_questions();
            }
        }
    }

    #[inline(never)]
    fn answer_questions(&mut self) {
        // Answers to beacons go first.
        self.act_on_notices();
        self.turns_questions_waited = 0;
        for question in self.questions.drain(..) {
            match question {
                Question::Ping { node, stamp } => self.mesh.send(node, Control::Pong { stamp }),
                Question::Probe { source, sent } => {
                    if let Some(incoming) = self.incoming.find(source) {
                        incoming.probe(sent);
                        incoming.list_news(&mut self.news);
                    }
                }
            }
        }
    }
}
