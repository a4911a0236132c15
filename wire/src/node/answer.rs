//! Reports on this node, a page at a time, so that no turn is long.

use super::Node;
use super::reading::sources_of;
use crate::control::Control;
use crate::report::{PublisherReport, Row, Section, SubscriberReport};
use crate::{Memory, NodeId, Output, Role, Subscribers, SubscriptionId, USUAL_QUEUE};

pub const ROWS_PER_PAGE: usize = 64;

/// A request for one page.
#[derive(Clone, Copy, Debug)]
pub struct Asked {
    pub section: Section,
    /// What was given as `next` with the page before.
    pub from: Option<u64>,
    by: NodeId,
    survey: u64,
}

type Page = (Vec<Row>, Option<u64>);

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    pub(super) fn asked(&mut self, by: NodeId, survey: u64, section: u8, from: Option<u64>) {
        let Some(section) = Section::from_repr(section) else {
            return self.send(by, Control::EndOfPage { survey, next: None });
        };
        // Whoever asks without reading the answers gets no more.
        if self.mesh.backlog_to(by) > 4 * USUAL_QUEUE {
            return;
        }
        let asked = Asked { section, from, by, survey };
        let (rows, next) = match section {
            Section::Summary | Section::Ids => return self.outputs.push_back(Output::Asked(asked)),
            Section::Peers => (self.mesh.members().map(|it| Row::Peer(it.1)).collect(), None),
            Section::Publishers => self.publishers_below(from.unwrap_or(u64::MAX)),
            Section::Subscribers => self.subscribers_from(SubscriptionId(from.unwrap_or(0))),
            Section::Multicast => {
                self.sound(by);
                (vec![Row::Heard(self.mesh.soundings_from(by))], None)
            }
        };
        self.answer(asked, rows, next);
    }

    pub fn answer(&mut self, Asked { by, survey, .. }: Asked, rows: Vec<Row>, next: Option<u64>) {
        for row in rows.iter().filter_map(|row| postcard::to_extend(row, Vec::new()).ok()) {
            self.send(by, Control::Row { survey, row });
        }
        self.send(by, Control::EndOfPage { survey, next });
    }

    /// From the end of the table, because a stream that closes gives its place to the last.
    fn publishers_below(&self, index: u64) -> Page {
        let (mut index, mut rows) = (index.min(self.outgoing.len() as u64), Vec::new());
        while rows.len() < ROWS_PER_PAGE && index > 0 {
            index -= 1;
            let stream = self.outgoing.get_index(index as usize);
            let Some((id, stream)) = stream.filter(|(_, it)| it.side.is_none()) else { continue };
            let (outgoing, end) = (&stream.outgoing, stream.outgoing.log.end());
            rows.push(Row::Publisher(PublisherReport {
                stream: id.0,
                topic: outgoing.topic.clone(),
                type_name: outgoing.tag.name.clone(),
                group: self.settings.group_of(&outgoing.topic),
                messages: end.sequence,
                bytes: end.offset,
                held_back_by: outgoing.holder().map(|node| self.mesh.name_of(node).clone()),
                audience: Vec::new(),
            }));
            rows.extend(self.roll(outgoing).audience.into_iter().map(Row::Audience));
        }
        (rows, Some(index).filter(|index| *index > 0))
    }

    fn subscribers_from(&self, first: SubscriptionId) -> Page {
        let mut interests = self.directory.interests_from(self.settings.node, first);
        let (lowest, highest) = sources_of(NodeId(0)..=NodeId(u64::MAX)).into_inner();
        let rows = interests.by_ref().take(ROWS_PER_PAGE).map(|(&id, interest)| {
            let role = &interest.wish.role;
            Row::Subscriber(SubscriberReport {
                pattern: interest.pattern.clone(),
                type_name: interest.wish.tag.name.clone(),
                skips: role.skips(),
                queue: if let Role::Queue(name) = role { Some(name.clone()) } else { None },
                is_matched: self.readings.range((id, lowest)..=(id, highest)).next().is_some(),
            })
        });
        (rows.collect(), interests.next().map(|(id, _)| id.0))
    }
}
