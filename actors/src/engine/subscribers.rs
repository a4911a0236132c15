//! Hands each stream's items to its subscribers, and their credit back to the stream.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fabricast_fabric::memory::{Bytes, Carver, Payload, Pool};
use fabricast_wire::record::Header;
use fabricast_wire::{Item, Origin, Position, Source, SubscriptionId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::handoff::{Chute, Feed, Letter, Post};

const SPILL_BLOCK: usize = 4 << 10;

struct Reader {
    subscription: SubscriptionId,
    feed: Arc<Feed>,
    /// What lies before this is not for it.
    start: Position,
}

struct Subscription {
    chute: Chute,
    sources: FxHashSet<Source>,
}

#[derive(Default)]
struct Readership {
    readers: Vec<Reader>,
    /// Copies for readers that lag share blocks with no other stream's, which they would pin.
    spill: Carver,
}

#[derive(Default)]
pub struct Subscribers {
    all: FxHashMap<SubscriptionId, Subscription>,
    streams: FxHashMap<Source, Readership>,
    /// Those to wake at the end of the turn.
    unannounced: Vec<SubscriptionId>,
}

impl Subscribers {
    pub fn add(&mut self, id: SubscriptionId, chute: Chute) {
        self.all.insert(id, Subscription { chute, sources: FxHashSet::default() });
    }

    /// Gives the streams that it may have been holding back.
    pub fn remove(&mut self, id: SubscriptionId) -> FxHashSet<Source> {
        let sources = self.all.remove(&id).map(|it| it.sources).unwrap_or_default();
        for source in &sources {
            let stream = self.streams.entry(*source);
            stream.and_modify(|stream| stream.readers.retain(|it| it.subscription != id));
        }
        sources
    }

    pub fn attach(&mut self, id: SubscriptionId, origin: Origin, start: Position) {
        let Some(subscription) = self.all.get_mut(&id) else { return };
        subscription.sources.insert(origin.source);
        let readers = &mut self.streams.entry(origin.source).or_default().readers;
        let feed = Arc::new(Feed { origin, consumed: start.offset.into() });
        readers.push(Reader { subscription: id, feed, start });
    }

    pub fn detach(&mut self, source: Source) {
        for reader in self.streams.remove(&source).into_iter().flat_map(|it| it.readers) {
            self.all.entry(reader.subscription).and_modify(|it| _ = it.sources.remove(&source));
        }
    }

    /// How far the slowest subscriber has read.
    pub fn consumed(&self, source: Source) -> Option<u64> {
        let readers = &self.streams.get(&source)?.readers;
        readers.iter().map(|it| it.feed.consumed.load(Ordering::Relaxed)).min()
    }

    /// The item ends at the offset `through`.
    #[inline]
    pub fn deliver(
        &mut self,
        source: Source,
        mut item: Item<Bytes>,
        (through, report): (u64, bool),
        pool: &Pool,
    ) {
        let Some(Readership { readers, spill }) = self.streams.get_mut(&source) else { return };
        if let Item::Messages { records, .. } = &mut item
            && records.pins_more()
        {
            let quota = (pool.size() / pool.block_size() / 4) as u32;
            let mut hoards = |reader: &Reader| {
                let subscription = self.all.get_mut(&reader.subscription);
                subscription.is_some_and(|it| it.chute.would_pass_quota(records, quota))
            };
            if (records.is_registered() && !pool.has_spare()) || readers.iter().any(&mut hoards) {
                spill.move_to_heap(records, pool, SPILL_BLOCK);
            }
        }
        for (reader, item) in readers.iter().zip(std::iter::repeat_n(item, readers.len())) {
            if let Some(item) = part_from(reader.start, item, through)
                && let Some(subscription) = self.all.get_mut(&reader.subscription)
            {
                let letter =
                    Letter { feed: reader.feed.clone(), item, receipt: report.then_some(through) };
                if subscription.chute.push(Post::Letter(letter)) {
                    self.unannounced.push(reader.subscription);
                }
            }
        }
    }

    pub fn post(&mut self, id: SubscriptionId, post: Post) {
        if self.all.get_mut(&id).is_some_and(|it| it.chute.push(post)) {
            self.unannounced.push(id);
        }
    }

    #[inline]
    pub fn announce(&mut self) {
        while let Some(id) = self.unannounced.pop() {
            if let Some(subscription) = self.all.get_mut(&id) {
                subscription.chute.announce();
            }
        }
    }
}

/// What lies at or after `start`, of an item that ends at `through`.
#[inline]
fn part_from(start: Position, item: Item<Bytes>, through: u64) -> Option<Item<Bytes>> {
    Some(match item {
        Item::Lost { next_sequence } => {
            Item::Lost { next_sequence: next_sequence.max(start.sequence) }
        }
        _ if through <= start.offset => return None,
        Item::Gap(missed) => {
            Item::Gap(missed.start.max(start.sequence).min(missed.end - 1)..missed.end)
        }
        Item::Messages { mut records, mut first_sequence } => {
            while through - start.offset < records.len() as u64 {
                records = records.slice(Header::read(&records)?.size()..records.len());
                first_sequence += 1;
            }
            // Only a start inside a record, which no sound publisher offers, leaves nothing.
            (!records.is_empty()).then_some(Item::Messages { records, first_sequence })?
        }
    })
}
