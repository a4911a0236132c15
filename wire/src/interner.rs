//! One copy of each value that thousands of topics have in common.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

/// The values come from the network, so they get the keyed hasher. Their order never shows.
pub struct Interner<T> {
    values: HashSet<Arc<T>>,
    /// With this many, those that nobody uses are dropped.
    sweep_at: usize,
}

impl<T: Hash + Eq> Interner<T> {
    pub fn share(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some(known) = self.values.get(&value) {
            return known.clone();
        } else if self.values.len() >= self.sweep_at {
            self.values.retain(|each| Arc::strong_count(each) > 1);
            self.sweep_at = 16 + 2 * self.values.len();
        }
        self.values.insert(value.clone());
        value
    }
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: HashSet::new(), sweep_at: 0 }
    }
}
