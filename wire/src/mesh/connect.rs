//! From a dial or a request to a link, and back.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use super::dial::{Callee, Dialler};
use super::{Attempt, Link, Mesh, Notice, Role, Standing};
use crate::control::Control;
use crate::handshake::Greeting;
use crate::{Event, Fault, LinkId, NodeId, Order, Refusal, Resource, Time};

/// Accepted connections that have yet to speak. Past this the oldest is closed, so idle ones keep nobody out.
const MAX_UNPROVEN: usize = 256;
/// One may fall in the moment when a node is rebuilding its listener.
const VACANCIES_TO_FORGET: u32 = 8;

impl Mesh {
    pub(super) fn dial(&mut self, callee: Callee, address: SocketAddr, now: Time) {
        if !self.leaving {
            let dialler = self.diallers.entry(callee).or_insert_with(|| Dialler::new(address, now));
            dialler.address = address;
            self.deadline = self.deadline.min(dialler.due);
        }
    }

    pub(super) fn start_attempt(&mut self, callee: Callee, now: Time) {
        let (link, crowd) = (self.begin(Role::Dialling(callee), now), self.diallers.len());
        let Some(dialler) = self.diallers.get_mut(&callee) else { return };
        let address = dialler.address;
        if let Some(replaced) = dialler.start(link, crowd, now, &mut self.random) {
            self.abandon(replaced);
        }
        let expected = if let Callee::Peer(node) = callee { Some(node) } else { None };
        self.order(Order::Dial { link, address, private_data: self.greeting.to(expected, link) });
    }

    fn begin(&mut self, role: Role, now: Time) -> LinkId {
        self.links_made += 1;
        let link = LinkId(self.links_made);
        self.attempts.insert(link, Attempt { role, deadline: now + self.connect_timeout });
        link
    }

    fn abandon(&mut self, link: LinkId) {
        if self.attempts.remove(&link).is_some() {
            self.order(Order::Close { link });
        }
    }

    pub(super) fn stop_dialling(&mut self, callee: Callee) {
        for link in self.diallers.remove(&callee).into_iter().flat_map(|it| it.attempts) {
            self.abandon(link);
        }
    }

    fn rank(&self, ours: LinkId, theirs: &Greeting) -> LinkId {
        if self.greeting.node() > theirs.node() { ours } else { theirs.link() }
    }

    /// Answers a connection request. Either way, the bytes are the answer's private data.
    pub fn admit(&mut self, request: &[u8], now: Time) -> Result<(LinkId, Vec<u8>), Vec<u8>> {
        let theirs = self.greeting.check(request).and_then(|theirs| {
            if self.leaving {
                Err(Refusal::Leaving)
            } else if !self.has_room_for(theirs.node()) {
                Err(Refusal::Full)
            } else {
                Ok(theirs)
            }
        });
        let theirs = theirs.map_err(|refusal| self.greeting.refusing(refusal))?;
        let unproven =
            self.attempts.iter().rev().filter(|(_, it)| matches!(it.role, Role::Accepted(_)));
        if let Some(oldest) = unproven.map(|(link, _)| *link).nth(MAX_UNPROVEN - 1) {
            self.abandon(oldest);
        }
        let link = self.begin(Role::Accepted(theirs), now);
        Ok((link, self.greeting.to(Some(theirs.node()), link)))
    }

    pub fn established(&mut self, link: LinkId, answer: &[u8], now: Time) {
        let Some(Role::Dialling(callee)) = self.attempts.get(&link).map(|it| it.role) else {
            return;
        };
        let theirs = match self.greeting.check(answer) {
            Ok(theirs) => theirs,
            Err(refusal) => return self.refused(link, Some(refusal), now),
        };
        let node = theirs.node();
        // The peer takes no notice of a connection that stays silent, so a spare one can just go.
        if self.link_to(node).is_none() {
            self.promote(link, &theirs, now);
        } else if matches!(callee, Callee::Seed(_)) {
            self.send(node, Control::AskPeers);
        }
        if let (Callee::Seed(address), Some(peer)) = (callee, self.peers.get_mut(&node)) {
            peer.address.get_or_insert(address);
            self.seed_answered(address, node);
        }
        self.abandon(link);
    }

    pub(super) fn seed_answered(&mut self, address: SocketAddr, node: NodeId) {
        if let Some(seed) = self.seeds.get_mut(&address) {
            (seed.node, seed.refusal_reported) = (Some(node), false);
            self.stop_dialling(Callee::Seed(address));
        }
    }

    /// With no reason, nobody listens there.
    pub fn refused(&mut self, link: LinkId, reason: Option<Refusal>, now: Time) {
        let role = self.attempts.get(&link).map(|attempt| attempt.role);
        self.fail(link, Fault::Rejected, now);
        let Some(Role::Dialling(callee)) = role else { return };
        match (callee, reason) {
            (Callee::Seed(_), Some(Refusal::Yourself)) => self.stop_dialling(callee),
            (Callee::Seed(_), None | Some(Refusal::Leaving)) => {}
            (Callee::Seed(address), Some(reason)) => {
                let seed = self.seeds.entry(address).or_default();
                if !std::mem::replace(&mut seed.refusal_reported, true) {
                    self.report(Event::Refused { address, reason });
                }
            }
            // It may have yet to be given a new key.
            (Callee::Peer(_), Some(Refusal::Full | Refusal::Key)) => {}
            (Callee::Peer(node), Some(reason)) if reason != Refusal::NotFabricast => {
                self.evict(node, now);
                self.forget(node, now);
            }
            (Callee::Peer(node), _) => {
                let Some(dialler) = self.diallers.get_mut(&callee) else { return };
                dialler.vacancies += 1;
                let is_member =
                    self.peers.get(&node).is_some_and(|it| it.standing == Standing::Member);
                if dialler.vacancies >= VACANCIES_TO_FORGET && !is_member {
                    self.forget(node, now);
                }
            }
        }
    }

    /// The peer at the other end of a link.
    #[inline]
    pub fn peer_on(&mut self, link: LinkId) -> Option<NodeId> {
        self.links.find(link).copied()
    }

    /// Makes a link of an accepted connection, unless its peer has a better one, and gives the peer.
    pub fn first_packet(&mut self, link: LinkId, now: Time) -> Option<NodeId> {
        let Role::Accepted(theirs) = self.attempts.get(&link)?.role else { return None };
        let rank = self.rank(link, &theirs);
        if self.link_mut(theirs.node()).is_none_or(|present| present.rank < rank) {
            self.promote(link, &theirs, now);
        }
        self.abandon(link);
        self.peer_on(link)
    }

    fn promote(&mut self, id: LinkId, theirs: &Greeting, now: Time) {
        let (node, rank) = (theirs.node(), self.rank(id, theirs));
        let Some(address) = self.address.filter(|_| self.has_room_for(node)) else { return };
        let version = self.greeting.common_version(theirs);
        self.drop_link(node);
        self.attempts.remove(&id);
        self.stop_dialling(Callee::Peer(node));
        self.links.insert(id, node);
        let (greeted, wants_peers, synced, backlog) = (false, false, false, VecDeque::new());
        if let Some(peer) = self.peer_or_new(node, now) {
            peer.link =
                Some(Link { id, rank, version, heard: now, greeted, wants_peers, synced, backlog });
            if theirs.is_observer() && peer.standing == Standing::Unmet {
                peer.standing = Standing::Observer;
            }
        }
        self.send(node, Control::Hello { name: self.name.clone(), address });
        self.ping(node, now);
        self.notices.push_back(Notice::LinkUp(node));
    }

    pub(super) fn drop_link(&mut self, node: NodeId) -> Option<Link> {
        let link = self.peers.get_mut(&node)?.link.take()?;
        self.links.swap_remove(&link.id);
        self.order(Order::Close { link: link.id });
        self.notices.push_back(Notice::LinkDown(node));
        Some(link)
    }

    /// Closes a link or an attempt, and tries again.
    pub fn fail(&mut self, link: LinkId, cause: Fault, now: Time) {
        if let Some(Attempt { role: Role::Dialling(callee), .. }) = self.attempts.get(&link)
            && let Some(dialler) = self.diallers.get_mut(callee)
        {
            dialler.fail(link, now, &mut self.random);
            self.deadline = self.deadline.min(dialler.due);
        }
        self.abandon(link);
        let Some(&node) = self.links.get(&link) else { return };
        if self.is_observer(node) {
            return self.forget(node, now);
        }
        let worked = self.drop_link(node).is_some_and(|link| link.greeted);
        let is_news = worked && self.address().is_some();
        let Some(peer) = self.peers.get_mut(&node) else { return };
        let (address, resource) = (peer.address, Resource::Link(peer.name.clone()));
        if is_news {
            peer.broken = Some((cause, now));
            self.report(Event::Fault { resource, cause });
        }
        if let Some(address) = address {
            // A link that dies young must not be dialled in a tight loop.
            let young = !worked || matches!(cause, Fault::Protocol | Fault::Forgery);
            let pause = Duration::from_millis(if young { self.random.u64(10..50) } else { 0 });
            self.dial(Callee::Peer(node), address, now + pause);
        }
    }

    pub(super) fn forget(&mut self, node: NodeId, now: Time) {
        self.drop_link(node);
        self.stop_dialling(Callee::Peer(node));
        self.vacate_seeds(node, now);
        if self.peers.remove(&node).is_some() {
            self.notices.push_back(Notice::Forgotten(node));
            self.doubts_directory = true;
        }
    }

    /// Another node may come to the address.
    pub(super) fn vacate_seeds(&mut self, node: NodeId, now: Time) {
        let seeds = self.seeds.iter_mut();
        let vacated: Vec<_> = seeds
            .filter_map(|(at, seed)| seed.node.take_if(|it| *it == node).and(Some(*at)))
            .collect();
        vacated.into_iter().for_each(|address| self.dial(Callee::Seed(address), address, now));
    }
}
