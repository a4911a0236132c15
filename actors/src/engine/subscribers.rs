//! Hands each stream's items to its subscribers, and their credit back to the stream.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fabricast_fabric::memory::{Bytes, Carver, Payload, Pool};
use fabricast_wire::record::Header;
use fabricast_wire::{Item, Origin, Position, Source, SubscriptionId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::handoff::{Chute, Feed, Letter, Post};

const SPILL_BLOCK: usize = 4 << 10;

type SharedChute = Rc<RefCell<Chute>>;

struct Reader {
    subscription: SubscriptionId,
    chute: SharedChute,
    feed: Arc<Feed>,
    /// What lies before this is not for it.
    start: Position,
}

struct Subscription {
    chute: SharedChute,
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
    unannounced: Vec<SharedChute>,
}

impl Subscribers {
    pub fn add(&mut self, id: SubscriptionId, chute: Chute) {
        self.all.insert(
            id,
            Subscription { chute: Rc::new(chute.into()), sources: FxHashSet::default() },
        );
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
        readers.push(Reader { subscription: id, chute: subscription.chute.clone(), feed, start });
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
            let quota = pool.blocks() as u32 / 4;
            let hoards = |it: &Reader| it.chute.borrow_mut().would_pass_quota(records, quota);
            if (records.is_registered() && !pool.has_spare()) || readers.iter().any(hoards) {
                spill.move_to_heap(records, pool, SPILL_BLOCK);
            }
        }
        let Some((last, others)) = readers.split_last() else { return };
        let (receipt, unannounced) = (report.then_some(through), &mut self.unannounced);
        for reader in others {
            reader.deliver(item.clone(), through, receipt, unannounced);
        }
        last.deliver(item, through, receipt, unannounced);
    }

    pub fn post(&mut self, id: SubscriptionId, post: Post) {
        self.all.get(&id).inspect(|it| push(&it.chute, post, &mut self.unannounced));
    }

    #[inline]
    pub fn announce(&mut self) {
        while let Some(chute) = self.unannounced.pop() {
            chute.borrow_mut().announce();
        }
    }
}

impl Reader {
    #[inline(always)]
    fn deliver(
        &self,
        item: Item<Bytes>,
        through: u64,
        receipt: Option<u64>,
        unannounced: &mut Vec<SharedChute>,
    ) {
        let is_all_its_own = matches!(&item, Item::Messages { records, .. }
            if through - records.len() as u64 >= self.start.offset);
        let item = if is_all_its_own { Some(item) } else { part_from(self.start, item, through) };
        if let Some(item) = item {
            let letter = Letter { feed: self.feed.clone(), item, receipt };
            push(&self.chute, Post::Letter(letter), unannounced);
        }
    }
}

#[inline(always)]
fn push(chute: &SharedChute, post: Post, unannounced: &mut Vec<SharedChute>) {
    if chute.borrow_mut().push(post) {
        unannounced.push(chute.clone());
    }
}

/// What lies at or after `start`, of an item that ends at `through`.
#[cold]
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
