//! The way up: from packets and datagrams to the handler of each frame.

use std::ops::Range;

use super::{Node, Question, ToSelf};
use crate::control::Control;
use crate::directory::Interest;
use crate::frame::{DATAGRAM_HEADER, Data, Frame, Frames, Malformed, PROBE};
use crate::{Fault, LinkId, Memory, NodeId, Source};

/// Under a flood of datagrams, questions are answered after this many turns, or this many pile up.
const LONGEST_DEFERRAL: u32 = 512;
const MAX_QUESTIONS: usize = 4096;

impl<M: Memory> Node<M> {
    #[inline]
    pub fn receive_packet(&mut self, link: LinkId, packet: &M::Bytes) {
        let sender = self.mesh.sender_on(link, self.now);
        self.act_on_notices();
        if sender.is_some_and(|node| self.read_packet(node, packet).is_err()) {
            self.mesh.fail(link, Fault::Protocol, self.now);
        }
        self.act_on_notices();
    }

    #[inline]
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

    /// The datagram lies at `place` in `bytes`.
    #[inline]
    pub fn receive_datagram(&mut self, bytes: &M::Bytes, place: Range<usize>) {
        if self.read_datagram(bytes, place).is_err() {
            self.counters.stray_datagrams += 1;
        }
    }

    #[inline]
    fn read_datagram(
        &mut self,
        bytes: &M::Bytes,
        mut place: Range<usize>,
    ) -> Result<(), Malformed> {
        let node = self.header.sender_of(&bytes[place.clone()]).ok_or(Malformed)?;
        if node == self.settings.node {
            return Ok(());
        }
        place.start += DATAGRAM_HEADER;
        for frame in (Frames { bytes, place }) {
            match frame? {
                Frame::Data(data) => self.receive_data(node, &data, Some(bytes)),
                Frame::Control(body) => match Control::read(body)? {
                    Some(Control::Announce { address }) => {
                        self.discovery_heard = self.now;
                        self.mesh.hear_of(node, address, self.now);
                    }
                    Some(Control::Beacon { group }) => self.groups.beacon(node, group),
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
                // Past the limit on readings the match is never confirmed, and so never counted.
                ToSelf::Control(control) => drop(self.receive_control(node, control)),
            }
        }
    }

    #[inline]
    fn receive_from_link(&mut self, node: NodeId, data: &Data, bytes: Option<&M::Bytes>) {
        if data.flags & PROBE == 0 {
            return self.receive_data(node, data, bytes);
        }
        self.defer(Question::Probe {
            source: Source { node, stream: data.stream },
            sent: data.offset,
        });
    }

    #[inline]
    fn receive_data(&mut self, node: NodeId, data: &Data, bytes: Option<&M::Bytes>) {
        // Other topics share the group.
        let Some(incoming) = self.incoming.get_mut(&Source { node, stream: data.stream }) else {
            return;
        };
        incoming.receive(data, bytes, &mut self.memory, &mut self.outputs);
        incoming.list_news(&mut self.news);
    }

    #[inline(never)]
    fn receive_control(&mut self, node: NodeId, control: Control) -> Result<(), Malformed> {
        let source = |stream| Source { node, stream };
        match control {
            Control::Status(status) => self.status(node, &status),
            Control::Repair { stream, start, end } => self.repair(node, stream, start..end),
            Control::Gone { stream, resume } => self.gone(source(stream), resume),

            Control::Ping { stamp } => self.defer(Question::Ping { node, stamp }),
            Control::Pong { stamp } => {
                if let Some(pinged) = self.mesh.pong(node, stamp, self.now) {
                    self.groups.alive(node, pinged, self.now);
                }
            }
            Control::AskPeers => self.mesh.ask_peers(node),
            Control::Peer { node, address } => self.mesh.hear_of(node, address, self.now),

            Control::Subscribe { subscription, topic, tag } => {
                let added = self.add_subscriber(node, subscription, Interest { topic, tag });
                added.then_some(()).ok_or(Malformed)?;
            }
            Control::Unsubscribe { subscription } => self.remove_subscriber(node, subscription),
            Control::AllSubscribed => {
                self.sweep_subscribers(node);
                self.mesh.mark_synced(node);
                self.mesh.send(node, Control::AllOffered);
            }
            Control::Offer { stream, subscription, start } => {
                self.offered(source(stream), subscription, start).then_some(()).ok_or(Malformed)?;
            }
            Control::Mismatch { subscription, published } => {
                self.mismatched(node, subscription, published);
            }
            Control::AllOffered => self.sweep_publishers(node),
            Control::Accept { subscription, status, uptake } => {
                self.accepted(node, subscription, &status, uptake);
            }
            Control::Withdraw { stream } => self.withdrawn(source(stream)),

            Control::Path { group, .. } if group == self.settings.discovery_group => {}
            Control::Path { group, state } => self.groups.asked(node, group, state, self.now),
            Control::Heard { group, capacity } => {
                self.groups.heard(node, group, capacity, self.now)
            }

            Control::Announce { .. }
            | Control::Beacon { .. }
            | Control::Hello { .. }
            | Control::Goodbye => return Err(Malformed),
        }
        Ok(())
    }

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
                    if let Some(incoming) = self.incoming.get_mut(&source) {
                        incoming.probe(sent);
                        incoming.list_news(&mut self.news);
                    }
                }
            }
        }
    }
}
