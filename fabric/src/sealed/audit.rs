//! Lets the simulator see that no nonce is used twice with one key.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashSet;

use super::keys::Secret;

type Used = FxHashSet<([u8; 32], u64)>;

thread_local! {
    static USED: RefCell<Option<Used>> = const { RefCell::new(None) };
    pub static REPEATED: Cell<bool> = const { Cell::new(false) };
}

/// Watches this thread from now on, afresh.
pub fn start() {
    USED.set(Some(Used::default()));
}

pub fn count() -> usize {
    USED.with_borrow(|used| used.as_ref().map_or(0, Used::len))
}

pub fn note(secret: &Secret, nonce: u64) {
    let is_new =
        USED.with_borrow_mut(|used| used.as_mut().is_none_or(|it| it.insert((*secret.0, nonce))));
    // A panic in a node's task would only stop that node.
    if !is_new {
        REPEATED.set(true);
    }
}
