//! What one listener wants.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use fabricast_wire::Name;

use super::{Kind, Notification, Trap};

/// A new filter passes everything. One that names a trap, a GID or LIDs, and no kind, passes only traps.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Filter {
    kinds: BTreeSet<Kind>,
    traps: BTreeSet<u16>,
    gid: Option<Ipv6Addr>,
    lids: Option<RangeInclusive<u16>>,
    pub(super) port: Option<(Name, u32)>,
    /// It takes the traps that others have registered for, and asks for none.
    pub(crate) is_passive: bool,
}

impl Filter {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn kinds(mut self, kinds: impl IntoIterator<Item = Kind>) -> Self {
        self.kinds.extend(kinds);
        self
    }

    /// In place of [`Trap::ALL`]. The number 0xffff stands for those.
    pub fn traps(mut self, numbers: impl IntoIterator<Item = u16>) -> Self {
        self.traps.extend(numbers);
        if self.traps.remove(&u16::MAX) {
            self.traps.extend(Trap::ALL);
        }
        self
    }

    /// Only traps about this port or group.
    pub fn gid(self, gid: Ipv6Addr) -> Self {
        Self { gid: Some(gid), ..self }
    }

    /// Only traps about a port with one of these LIDs. Traps 64 to 67 tell none.
    pub fn lids(self, lids: RangeInclusive<u16>) -> Self {
        Self { lids: Some(lids), ..self }
    }

    /// The port to reach the administrator by, in place of the first that is active. A process uses
    /// one: that of its oldest listener that names any.
    pub fn through(self, device: Name, port: u32) -> Self {
        Self { port: Some((device, port)), ..self }
    }

    pub(super) fn wants(&self, kind: Kind) -> bool {
        let is_for_traps = !self.traps.is_empty() || self.gid.is_some() || self.lids.is_some();
        self.kinds.contains(&kind)
            || if is_for_traps { kind == Kind::Trap } else { self.kinds.is_empty() }
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = u16> {
        let all = Trap::ALL.into_iter().filter(|_| self.traps.is_empty() && self.wants(Kind::Trap));
        self.traps.iter().copied().chain(all)
    }

    pub(super) fn passes(&self, notification: &Notification) -> bool {
        let is_named = |number| self.numbers().any(|each| each == number);
        match notification {
            Notification::Registered { trap } => is_named(*trap),
            Notification::Trap(trap) => {
                is_named(trap.number)
                    && self.gid.is_none_or(|gid| gid == trap.gid)
                    && self
                        .lids
                        .as_ref()
                        .is_none_or(|lids| trap.lid.is_some_and(|it| lids.contains(&it)))
            }
            other => other.kind().is_none_or(|kind| self.wants(kind)),
        }
    }
}
