//! A map for the data path, where most lookups are for the same key as the last.

use std::hash::Hash;
use std::ops::{Deref, DerefMut};

use indexmap::IndexMap;

/// Its order does not depend on the hashes, so their random key does not harm a replay.
type Entries<K, V> = IndexMap<K, V, foldhash::fast::RandomState>;

pub struct Table<K, V> {
    entries: Entries<K, V>,
    recent: usize,
}

impl<K: Copy + Hash + Eq, V> Table<K, V> {
    /// The value, and its index until the next removal.
    #[inline(always)]
    pub fn find_indexed(&mut self, key: K) -> Option<(usize, &mut V)> {
        if self.entries.get_index(self.recent).is_none_or(|(recent, _)| *recent != key) {
            return self.search(key);
        }
        self.entries.get_index_mut(self.recent).map(|(_, value)| (self.recent, value))
    }

    #[inline(always)]
    pub fn find(&mut self, key: K) -> Option<&mut V> {
        self.find_indexed(key).map(|(_, value)| value)
    }

    #[inline(never)]
    fn search(&mut self, key: K) -> Option<(usize, &mut V)> {
        let (index, _, value) = self.entries.get_full_mut(&key)?;
        self.recent = index;
        Some((index, value))
    }
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { entries: Entries::default(), recent: 0 }
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = Entries<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<K, V> DerefMut for Table<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}
