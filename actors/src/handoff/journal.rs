//! What a broker remembers of its events: who is there, what is broken, and what has been.

use std::collections::{BTreeMap, VecDeque};

use fabricast_wire::report::{Actor, IdReport, Incident, Outage};
use fabricast_wire::{Event, Fault, LinkId, Name, Resource, Stats, Time};

use crate::owners::Owner;

const INCIDENTS_KEPT: usize = 16;

#[derive(Clone, Copy)]
struct Record {
    recoveries: u64,
    last_fault: (Fault, Time),
    is_out: bool,
}

#[derive(Default)]
pub struct Journal {
    /// In the order that they joined.
    pub nodes: Vec<Name>,
    pub links: BTreeMap<LinkId, Name>,
    records: BTreeMap<Resource, Record>,
    incidents: VecDeque<(Time, Name)>,
    faults: u64,
    recoveries: u64,
    evictions: u64,
}

impl Journal {
    pub fn note(&mut self, event: &Event, now: Time) {
        match event {
            Event::PeerJoined { node, .. } => self.nodes.push(node.clone()),
            Event::PeerLeft { node } | Event::PeerEvicted { node } => {
                self.nodes.extract_if(.., |each| each == node).next();
                let is_evicted = matches!(event, Event::PeerEvicted { .. });
                // One that could say goodbye is not the namesake whose link is out.
                if is_evicted || !self.nodes.contains(node) {
                    self.forget(&Resource::Link(node.clone()));
                }
                self.evictions += u64::from(is_evicted);
            }
            Event::Fault { resource, cause } => {
                let recoveries = self.records.get(resource).map_or(0, |it| it.recoveries);
                self.records.insert(
                    resource.clone(),
                    Record { recoveries, last_fault: (*cause, now), is_out: true },
                );
                self.faults += 1;
            }
            Event::Recovered { resource, .. } => {
                self.records
                    .entry(resource.clone())
                    .and_modify(|it| (it.recoveries, it.is_out) = (it.recoveries + 1, false));
                self.recoveries += 1;
            }
            _ => {}
        }
        if event.is_trouble() {
            self.incidents.drain(..self.incidents.len().saturating_sub(INCIDENTS_KEPT - 1));
            self.incidents.push_back((now, Name::lossy(&event.to_string())));
        }
    }

    /// It is no longer needed, mended or not.
    pub fn forget(&mut self, resource: &Resource) {
        self.records.remove(resource);
    }

    /// Why and since when it is out.
    pub fn outage(&self, resource: &Resource) -> Option<(Fault, Time)> {
        self.records.get(resource).filter(|it| it.is_out).map(|it| it.last_fault)
    }

    pub fn outages(&self, now: Time) -> Vec<Outage> {
        let out = self.records.iter().filter(|(_, record)| record.is_out);
        out.map(|(resource, &Record { last_fault: (cause, since), .. })| {
            Outage::new(resource.clone(), cause, now - since)
        })
        .collect()
    }

    pub fn incidents(&self, now: Time) -> Vec<Incident> {
        self.incidents.iter().map(|(at, text)| Incident::new(now - *at, text.clone())).collect()
    }

    pub fn add_to(&self, stats: &mut Stats) {
        (stats.faults, stats.recoveries, stats.evictions) =
            (self.faults, self.recoveries, self.evictions);
        stats.peers = self.nodes.len() as u64;
    }

    /// Adds what the back end does not know of an id.
    pub fn annotate(&self, id: &mut IdReport, owner: Owner) {
        let mut serves = vec![Resource::Device];
        id.owner = Some(match owner {
            Owner::Device(_) => Actor::Device,
            Owner::Listener(_) => Actor::Listener,
            Owner::Multicast(_) => {
                id.groups.sort();
                let unicast = id.destination.or(id.source).map(fabricast_wire::group_of_one);
                let groups = id.groups.iter().copied().chain(unicast);
                serves.extend(groups.map(Resource::Group).chain([Resource::Multicast]));
                Actor::Multicast
            }
            Owner::Link(link) => {
                id.peer = self.links.get(&link).cloned();
                serves.extend(id.peer.clone().map(Resource::Link));
                Actor::Peer
            }
        });
        let records = serves.iter().filter_map(|resource| self.records.get(resource));
        id.recoveries = records.clone().map(|it| it.recoveries).sum();
        id.last_error = records.map(|it| it.last_fault).max_by_key(|it| it.1).map(|it| it.0);
    }
}
