//! Hands each stream's items to its subscribers, and decides which blocks they may pin.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fabricast_fabric::memory::{Bytes, Carver, Payload, Pool};
use fabricast_wire::record::Header;
use fabricast_wire::{Item, Mismatch, Origin, Position, Subscribers, SubscriptionId};
use rustc_hash::FxHashMap;

use crate::handoff::{Chute, Feed, Notice, Run};

const SPILL_BLOCK: usize = 4 << 10;

type SharedChute = Rc<RefCell<Chute>>;

struct Reader {
    subscription: SubscriptionId,
    chute: SharedChute,
    feed: Arc<Feed>,
    /// What lies before this is not for it.
    start: Position,
}

#[derive(Default)]
pub struct Readership {
    readers: Vec<Reader>,
    /// Copies for readers that lag share blocks with no other stream's, which they would pin.
    spill: Carver,
}

pub struct Chutes {
    /// Set at least once for each block that is delivered from.
    pub has_delivered: bool,
    pool: Pool,
    all: FxHashMap<SubscriptionId, SharedChute>,
    /// The block that was last found fit to lend.
    lent_block: usize,
    /// Those to wake at the end of the turn.
    unannounced: Vec<SharedChute>,
}

impl Chutes {
    pub fn new(pool: Pool) -> Self {
        let (has_delivered, all, lent_block, unannounced) = Default::default();
        Self { has_delivered, pool, all, lent_block, unannounced }
    }

    pub fn add(&mut self, id: SubscriptionId, chute: Chute) {
        self.all.insert(id, Rc::new(chute.into()));
    }

    pub fn remove(&mut self, id: SubscriptionId) {
        self.all.remove(&id);
    }

    pub fn stop_all(&self) {
        // One that a panic left borrowed is stopped when it is dropped.
        self.all.values().filter_map(|it| it.try_borrow().ok()).for_each(|chute| chute.stop());
    }

    #[inline]
    pub fn has_unannounced(&self) -> bool {
        !self.unannounced.is_empty()
    }

    #[inline(always)]
    pub fn announce(&mut self) {
        while let Some(chute) = self.unannounced.pop() {
            chute.borrow_mut().announce();
        }
    }

    pub fn announce_to(&self, id: SubscriptionId) {
        self.all.get(&id).inspect(|chute| chute.borrow_mut().announce());
    }

    /// For posting to. Its reader is woken at the end of the turn.
    #[inline(always)]
    fn open<'a>(&mut self, chute: &'a SharedChute) -> RefMut<'a, Chute> {
        let mut open = chute.borrow_mut();
        if open.owe_announcement() {
            self.unannounced.push(chute.clone());
        }
        open
    }

    /// Leaves the records where they lie, unless the pool is short or a reader holds too much of it.
    fn lend_or_spill(
        &mut self,
        Readership { readers, spill }: &mut Readership,
        records: &mut Bytes,
    ) {
        let (block, quota) = (records.block_id(), self.pool.blocks() as u32 / 4);
        let hoards = |it: &Reader| {
            let mut chute = it.chute.borrow_mut();
            !chute.is_on(block) && chute.is_at_quota(quota)
        };
        if (records.is_registered() && !self.pool.has_spare()) || readers.iter().any(hoards) {
            spill.move_to_heap(records, &self.pool, SPILL_BLOCK);
        } else {
            self.lent_block = block;
        }
    }

    #[inline(never)]
    fn deliver_to_each(
        &mut self,
        readership: &mut Readership,
        mut item: Item<Bytes>,
        through: u64,
        report: bool,
    ) {
        self.has_delivered = true;
        if let Item::Messages { records, .. } = &mut item
            && records.pins_more()
        {
            self.lend_or_spill(readership, records);
        }
        for Reader { chute, feed, start, .. } in &readership.readers {
            let Some(item) = part_from(*start, item.clone(), through) else { continue };
            let (mut chute, origin) = (self.open(chute), || feed.origin.clone());
            if report {
                chute.ask_for_receipt(feed.clone(), through);
            }
            match item {
                Item::Messages { records, first_sequence } => {
                    if records.pins_more() {
                        chute.move_to(records.block_id());
                    }
                    chute.push(Run { records, feed: feed.clone(), first_sequence });
                }
                Item::Gap(sequences) => chute.notify(Notice::Gap { origin: origin(), sequences }),
                Item::Lost { next_sequence } => {
                    chute.notify(Notice::Lost { origin: origin(), next_sequence })
                }
            }
        }
    }
}

impl Subscribers<Bytes> for Chutes {
    type Readers = Readership;

    fn attach(&mut self, to: &mut Readership, id: SubscriptionId, origin: Origin, start: Position) {
        let Some(chute) = self.all.get(&id).cloned() else { return };
        let feed = Arc::new(Feed { origin, consumed: start.offset.into() });
        to.readers.push(Reader { subscription: id, chute, feed, start });
    }

    fn detach(from: &mut Readership, id: SubscriptionId) {
        from.readers.retain(|it| it.subscription != id);
    }

    #[inline(always)]
    fn deliver(&mut self, to: &mut Readership, item: Item<Bytes>, through: u64, report: bool) {
        // More of the same block for the only reader leaves nothing to decide.
        if let [Reader { chute, feed, start, .. }] = &to.readers[..]
            && let Item::Messages { records, first_sequence } = &item
            && !report
            && *first_sequence >= start.sequence
            && records.block_id() == self.lent_block
            && let mut chute = self.open(chute)
            && chute.is_on(self.lent_block)
            && let Item::Messages { records, first_sequence } = item
        {
            return chute.push(Run { records, feed: feed.clone(), first_sequence });
        }
        self.deliver_to_each(to, item, through, report);
    }

    fn consumed(of: &Readership) -> Option<u64> {
        of.readers.iter().map(|it| it.feed.consumed.load(Ordering::Relaxed)).min()
    }

    fn mismatch(&mut self, id: SubscriptionId, mismatch: Mismatch) {
        if let Some(chute) = self.all.get(&id).cloned() {
            self.open(&chute).notify(Notice::Mismatch(mismatch));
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
