//! Asks nodes for their reports, and gathers the pages.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Node;
use crate::control::Control;
use crate::report::{NodeReport, Section};
use crate::{Memory, Name, NodeId, Output, Subscribers, Time};

/// A survey ends when no node has sent a page for this long.
const PATIENCE: Duration = Duration::from_secs(1);
/// Of all nodes together. Reports that go on are left incomplete.
const MAX_ROWS: usize = 1 << 22;
/// Soundings wait this long, so that no peer can ask for a flood of them.
const SOUNDING_DELAY: Duration = Duration::from_millis(20);

/// Whom a survey asks.
#[derive(Clone, Debug)]
pub enum Surveyed {
    Itself,
    Others,
    Named(Name),
}

pub struct Survey {
    sections: Vec<Section>,
    /// Each with the index of the section that it is sending.
    nodes: BTreeMap<NodeId, (NodeReport, usize)>,
    unfinished: usize,
    rows: usize,
    heard: Time,
}

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    /// `Output::Surveyed` follows.
    pub fn survey(&mut self, number: u64, whom: &Surveyed, sections: Vec<Section>) {
        let nodes: Vec<_> = match whom {
            Surveyed::Itself => vec![(self.settings.node, self.mesh.itself())],
            Surveyed::Others => self.mesh.members().collect(),
            Surveyed::Named(name) => self.mesh.members().filter(|it| it.1.name == *name).collect(),
        };
        let linked: Vec<_> = nodes.iter().filter(|it| it.1.has_link).map(|it| it.0).collect();
        let nodes = nodes.into_iter().map(|(node, it)| (node, (NodeReport::of(it), 0))).collect();
        let survey = Survey { sections, nodes, unfinished: linked.len(), rows: 0, heard: self.now };
        self.surveys.insert(number, survey);
        linked.into_iter().for_each(|node| self.ask_for_page(number, node, None));
        self.end_surveys();
    }

    fn ask_for_page(&mut self, number: u64, node: NodeId, from: Option<u64>) {
        let Some(survey) = self.surveys.get_mut(&number) else { return };
        let Some((report, index)) = survey.nodes.get_mut(&node) else { return };
        let Some(&section) = survey.sections.get(*index) else {
            report.multicast.back = self.mesh.soundings_from(node);
            (report.is_complete, survey.unfinished) = (true, survey.unfinished.saturating_sub(1));
            return;
        };
        if section == Section::Multicast {
            self.sound(node);
        }
        self.send(node, Control::AskReport { survey: number, section: section as u8, from });
    }

    pub(super) fn take_row(&mut self, node: NodeId, number: u64, row: &[u8]) {
        if let Some(survey) = self.surveys.get_mut(&number).filter(|it| it.rows < MAX_ROWS)
            && let Some((report, _)) = survey.nodes.get_mut(&node)
            && let Ok(row) = postcard::from_bytes(row)
        {
            survey.rows += 1;
            report.add(row);
        }
    }

    pub(super) fn turn_page(&mut self, node: NodeId, number: u64, next: Option<u64>) {
        if let Some(survey) = self.surveys.get_mut(&number).filter(|it| it.rows < MAX_ROWS)
            && let Some((_, index)) = survey.nodes.get_mut(&node).filter(|it| !it.0.is_complete)
        {
            *index += usize::from(next.is_none());
            (survey.heard, survey.rows) = (self.now, survey.rows + 1);
            self.ask_for_page(number, node, next);
            self.end_surveys();
        }
    }

    pub(super) fn end_surveys(&mut self) {
        let is_over = |_: &_, it: &mut Survey| it.unfinished == 0 || self.now - it.heard > PATIENCE;
        for (survey, Survey { nodes, .. }) in self.surveys.extract_if(.., is_over) {
            let mut reports: Vec<_> = nodes.into_values().map(|(report, _)| report).collect();
            reports.iter_mut().for_each(NodeReport::tidy);
            reports.sort_by(|a, b| a.name.cmp(&b.name));
            self.outputs.push_back(Output::Surveyed { survey, reports });
        }
    }

    /// Soundings go with the next announcement.
    pub(super) fn sound(&mut self, node: NodeId) {
        if self.announce_at != Time::NEVER {
            self.to_sound.insert(node);
            self.announce_at = self.announce_at.min(self.now + SOUNDING_DELAY);
        }
    }
}
