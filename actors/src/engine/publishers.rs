//! Takes what publishers have written to their streams, and tells them how it fares.

use std::time::{Duration, Instant};

use fabricast_fabric::memory::Warden;
use fabricast_wire::{StreamId, Topic, TypeTag};
use rustc_hash::FxHashMap;

use super::State;
use crate::handoff::{Collector, Progress};

/// A publisher that has had nothing for this many turns must ring.
const QUIET_TURNS: u32 = 256;
/// It is looked at for this much longer, which is far more than a store takes to reach another core.
const LAST_LOOK: Duration = Duration::from_micros(20);
/// Less than this in slow publishers' blocks is not worth interrupting their threads for.
const WORTH_RECLAIMING: usize = 32 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
enum Watch {
    #[default]
    Off,
    On,
    Until(Instant),
}

struct Publication {
    collector: Collector,
    quiet_turns: u32,
    watch: Watch,
    holding: bool,
    collected: u64,
    released: u64,
    released_at_tick: u64,
}

impl Publication {
    #[inline]
    fn list_as_holding(&mut self, list: &mut Vec<StreamId>) {
        if !std::mem::replace(&mut self.holding, true) {
            list.push(self.collector.stream);
        }
    }
}

#[derive(Default)]
pub struct Publishers {
    all: FxHashMap<StreamId, Publication>,
    /// Those looked at on each turn.
    watched: Vec<StreamId>,
    /// Those that may hold memory, and are looked at on each tick.
    holding: Vec<StreamId>,
}

impl Publishers {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Before a sleep, those still watched are owed a last look.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        (!self.watched.is_empty()).then(|| now + LAST_LOOK)
    }

    pub fn watch(&mut self, stream: StreamId) {
        let Some(publication) = self.all.get_mut(&stream) else { return };
        publication.quiet_turns = 0;
        if std::mem::replace(&mut publication.watch, Watch::On) == Watch::Off {
            self.watched.push(stream);
        }
    }

    #[inline]
    pub fn release(&mut self, stream: StreamId, offset: u64) {
        if let Some(publication) = self.all.get_mut(&stream) {
            publication.released = offset;
            publication.collector.release(offset);
        }
    }

    pub fn update(&self, stream: StreamId, change: impl FnOnce(&mut Progress)) {
        if let Some(publication) = self.all.get(&stream) {
            publication.collector.update(change);
        }
    }
}

impl State {
    pub(super) fn add_publisher(&mut self, topic: Topic, tag: TypeTag, collector: Collector) {
        let stream = collector.stream;
        let (quiet_turns, watch, holding, collected, released, released_at_tick) =
            Default::default();
        let publication = Publication {
            collector,
            quiet_turns,
            watch,
            holding,
            collected,
            released,
            released_at_tick,
        };
        self.publishers.all.insert(stream, publication);
        self.publishers.watch(stream);
        self.node.add_publisher(stream, topic, tag);
    }

    /// True if any had something. With `unwatch`, each must ring from now on.
    #[inline]
    pub(super) fn collect(&mut self, unwatch: bool) -> bool {
        let (mut index, mut busy) = (0, false);
        while let Some(&stream) = self.publishers.watched.get(index) {
            let Publishers { all, watched, holding } = &mut self.publishers;
            let Some(publication) = all.get_mut(&stream) else {
                watched.swap_remove(index);
                continue;
            };
            index += 1;
            match publication.watch {
                Watch::On if !unwatch && publication.quiet_turns < QUIET_TURNS => {
                    publication.quiet_turns += 1;
                }
                Watch::On => {
                    publication.collector.unwatch();
                    publication.watch = Watch::Until(self.clock.now() + LAST_LOOK);
                }
                Watch::Until(end) if self.now < end => {}
                Watch::Until(_) | Watch::Off => {
                    publication.watch = Watch::Off;
                    publication.list_as_holding(holding);
                    index -= 1;
                    watched.swap_remove(index);
                }
            }
            if publication.collector.has_news() {
                busy |= self.collect_from(stream);
            }
        }
        busy
    }

    fn collect_from(&mut self, stream: StreamId) -> bool {
        let Some(mut publication) = self.publishers.all.get_mut(&stream) else { return false };
        let (flush, close) = publication.collector.take_requests();
        let mut busy = flush || close;
        while let Some((records, count)) = publication.collector.take() {
            publication.collected += records.len() as u64;
            (publication.quiet_turns, busy) = (0, true);
            publication.list_as_holding(&mut self.publishers.holding);
            // A subscriber made before these were written must get them.
            if self.hub.has_commands() {
                self.obey_commands();
                let Some(same) = self.publishers.all.get_mut(&stream) else { return true };
                publication = same;
            }
            self.node.publish(stream, records, count);
        }
        if close {
            self.node.close(stream);
        } else if flush {
            self.node.flush(stream);
        }
        busy
    }

    pub(super) fn close_publishers(&mut self) {
        let mut streams: Vec<_> = self.publishers.all.keys().copied().collect();
        streams.sort();
        for stream in streams {
            self.publishers.all.get(&stream).inspect(|it| it.collector.refuse_more());
            self.collect_from(stream);
            let collected = self.publishers.all.get(&stream).map(|it| it.collected);
            self.publishers.update(stream, |progress| progress.closed_at = collected);
            self.node.close(stream);
        }
    }

    pub(super) fn refresh_audience(&mut self, stream: StreamId) {
        let Some(publication) = self.publishers.all.get(&stream) else { return };
        let audience = self.node.audience(stream);
        let subscribers = audience.iter().map(|node| node.subscribers).sum();
        self.hub.audiences.insert(stream, audience);
        publication.collector.update(|progress| {
            progress.subscribers = subscribers;
            progress.was_ever_heard |= subscribers > 0;
        });
    }

    pub(super) fn finish_publisher(&mut self, stream: StreamId) {
        self.publishers.update(stream, |progress| progress.finished = true);
        self.publishers.all.remove(&stream);
        self.hub.audiences.remove(&stream);
    }

    fn reclaim_idle_blocks(&mut self) {
        let Publishers { all, holding, .. } = &mut self.publishers;
        let idle = |stream| all.get_mut(stream)?.collector.idle_block();
        let (sizes, wardens): (Vec<usize>, Vec<_>) = holding.iter().filter_map(idle).unzip();
        if sizes.iter().sum::<usize>() >= WORTH_RECLAIMING {
            Warden::close_all(&wardens);
        }
    }

    /// Frees the blocks of slow publishers, and the registered blocks of stalled ones.
    pub(super) fn tidy_publishers(&mut self) {
        self.reclaim_idle_blocks();
        // Each stays marked as holding, so that collecting does not list it twice.
        for stream in std::mem::take(&mut self.publishers.holding) {
            self.collect_from(stream);
            let Some(publication) = self.publishers.all.get_mut(&stream) else { continue };
            let Publication { collected, released, .. } = *publication;
            let stalled =
                std::mem::replace(&mut publication.released_at_tick, released) == released;
            publication.holding = publication.collector.has_block() || released < collected;
            self.publishers.holding.extend(publication.holding.then_some(stream));
            if stalled {
                self.node.relocate(stream, |memory, records| {
                    if records.is_registered() {
                        memory.move_to_heap(records);
                    }
                });
            }
            self.refresh_audience(stream);
        }
    }
}
