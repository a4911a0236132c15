//! What all streams of one subscriber share.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fabricast_wire::{GapCause, Role, Source, Wish};

use crate::handoff::{Chute, Feed, Latest, Manner, Notice, OpenGap, OpenLatest, Post, Run};

/// What a subscriber may leave unread beyond its credit: while it catches up on history, and as the
/// latest of each key.
pub const SET_ASIDE: u64 = 64 << 20;

pub struct Subscription {
    pub chute: Chute,
    pub skips: bool,
    pub manner: Manner,
    /// Messages of any other type are converted.
    pub fingerprint: Option<u64>,
    pub aside: Option<Box<Aside>>,
}

#[derive(Default)]
pub struct Aside {
    /// Of `SET_ASIDE`, while catching up.
    pub used: u64,
    /// Live streams whose history is not over.
    pub held: BTreeMap<Source, (Arc<Feed>, Vec<Post>)>,
    /// Of streams whose last post is such.
    pub latest: BTreeMap<Source, Arc<OpenLatest>>,
    latest_size: Arc<AtomicUsize>,
}

impl Subscription {
    pub fn new(Wish { role, tag, .. }: &Wish, manner: Manner, chute: Chute) -> Self {
        let fingerprint = Some(tag.fingerprint).filter(|_| *role != Role::Tap);
        Self { chute, skips: role.skips(), manner, fingerprint, aside: None }
    }

    pub fn wants_boundaries(&self) -> bool {
        self.manner.wants_boundaries
    }

    pub fn go_live(&mut self, source: Source, missed: Range<u64>) {
        let Some((feed, posts)) = self.aside.as_mut().and_then(|it| it.held.remove(&source)) else {
            return;
        };
        let live = self.wants_boundaries().then(|| Notice::Live(feed.origin.clone()).into());
        let gap = (!missed.is_empty())
            .then(|| Post::Gap(OpenGap::new(feed, missed, GapCause::Behind, 0)));
        gap.into_iter().chain(live).chain(posts).for_each(|post| self.chute.push(post));
    }

    /// Whether these bytes can join the latest of each key.
    pub fn can_conflate(&self, len: usize) -> bool {
        let waiting = self.aside.as_ref().map_or(0, |it| it.latest_size.load(Relaxed));
        self.manner.is_conflating && (waiting + len) as u64 <= SET_ASIDE
    }

    /// If the subscriber has come to all before, it gives what to post, and what to pass to `keep_open`.
    pub fn conflate(&mut self, run: &Run) -> Option<(Post, Arc<OpenLatest>)> {
        let aside = self.aside.get_or_insert_default();
        if aside.latest.get(&run.feed.origin.source).is_some_and(|open| open.merge(run)) {
            return None;
        }
        let open = OpenLatest::new(aside.latest_size.clone());
        open.merge(run);
        Some((Notice::Latest(Latest::new(run.feed.clone(), open.clone())).into(), open))
    }

    pub fn keep_open(&mut self, source: Source, open: Arc<OpenLatest>) {
        self.aside.get_or_insert_default().latest.insert(source, open);
    }
}
