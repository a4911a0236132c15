//! Tables of ids: a back end's own, and the kernel's.

pub(crate) mod kernel;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use fabricast_wire::Name;
pub use fabricast_wire::report::{IdReport, IdState, PortSpace};
pub use kernel::host_ids;

use crate::Token;

/// The ids that one back end holds. Any thread may read it.
#[derive(Clone, Default)]
pub struct IdTable(Arc<Rows>);

#[derive(Default)]
struct Rows {
    interface: Option<Name>,
    made: AtomicU64,
    by_serial: DashMap<u64, (Token, IdReport)>,
}

/// An id is in the table for as long as it holds this.
pub(crate) struct IdEntry(IdTable, u64);

impl IdTable {
    pub(crate) fn at(address: IpAddr) -> Self {
        let interface = crate::interface_of(address).ok().map(|it| Name::lossy(&it));
        Self(Rows { interface, ..Rows::default() }.into())
    }

    pub(crate) fn enter(&self, token: Token, port_space: PortSpace, state: IdState) -> IdEntry {
        let (mut id, serial) = (IdReport::default(), self.0.made.fetch_add(1, Ordering::Relaxed));
        (id.port_space, id.state) = (port_space, state);
        (id.interface, id.pid) = (self.0.interface.clone(), Some(std::process::id()));
        self.0.by_serial.insert(serial, (token, id));
        IdEntry(self.clone(), serial)
    }

    /// Oldest first, each with a serial number that only rises.
    pub fn rows_from(&self, first: u64) -> Vec<(u64, Token, IdReport)> {
        let mut rows: Vec<_> = self
            .0
            .by_serial
            .iter()
            .filter(|it| *it.key() >= first)
            .map(|it| (*it.key(), it.0, it.1.clone()))
            .collect();
        rows.sort_by_key(|(serial, ..)| *serial);
        rows
    }
}

impl IdEntry {
    pub fn update(&self, change: impl FnOnce(&mut IdReport)) {
        self.0.0.by_serial.entry(self.1).and_modify(|(_, id)| change(id));
    }

    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    pub fn set_token(&self, token: Token) {
        self.0.0.by_serial.entry(self.1).and_modify(|row| row.0 = token);
    }
}

impl Drop for IdEntry {
    fn drop(&mut self) {
        self.0.0.by_serial.remove(&self.1);
    }
}
