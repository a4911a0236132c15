//! Follows the key file and the names of peers. Either may block, so each has a thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabricast_actors::Hub;
use fabricast_wire::MAX_PEERS;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::config::{Seed, read_keys};
use crate::report::Status;
use crate::{Config, Error, Event, Name, block_for};

const ROUND: Duration = Duration::from_secs(1);
/// Between two lookups of a name, while the node has peers and all is well.
const CALM: Duration = Duration::from_secs(10);

/// `cores` are those that the process had before the broker was pinned.
pub fn start(config: &Config, hub: &Arc<Hub>, cores: Option<CpuSet>) -> Result<(), Error> {
    let repeat = |mut work: Box<dyn FnMut(&Hub) + Send>| {
        let hub = hub.clone();
        let run = move || {
            // If it fails, the thread shares the broker's core.
            let _ = cores.map(|cores| sched_setaffinity(None, &cores));
            work(&hub);
            while block_for(ROUND, hub.stopped()).is_none() {
                work(&hub);
            }
        };
        std::thread::Builder::new()
            .name("fabricast-upkeep".into())
            .spawn(run)
            .map(drop)
            .map_err(Error::Thread)
    };
    // A pipe gives its contents once.
    if let Some(path) = config.key_file.clone().filter(|path| path.is_file()) {
        let mut complaints = Complaints::default();
        repeat(Box::new(move |hub| {
            complaints
                .unless_known(hub, &path.to_string_lossy(), read_keys(&path))
                .map(|keys| hub.set_keys(keys));
        }))?;
    }
    if config.peers.iter().any(|seed| matches!(seed, Seed::Name(..))) {
        let (seeds, bound) = (config.peers.clone(), config.address);
        let (mut complaints, mut found, mut looked) =
            (Complaints::default(), vec![Vec::new(); seeds.len()], None::<Instant>);
        repeat(Box::new(move |hub| {
            let is_calm = hub.health().status == Status::Healthy && !hub.nodes().is_empty();
            if is_calm && looked.is_some_and(|at| at.elapsed() < CALM) {
                return;
            }
            looked = Some(Instant::now());
            // A name keeps its last addresses while the resolver fails.
            for (seed, addresses) in seeds.iter().zip(&mut found) {
                if let Some(now) =
                    complaints.unless_known(hub, &seed.to_string(), seed.resolve(bound))
                {
                    *addresses = now;
                }
            }
            hub.set_seeds(
                BTreeSet::from_iter(found.concat()).into_iter().take(MAX_PEERS).collect(),
            );
        }))?;
    }
    Ok(())
}

#[derive(Default)]
struct Complaints(BTreeMap<String, String>);

impl Complaints {
    /// Tells of a failure, unless it is the same as last time.
    fn unless_known<T>(&mut self, hub: &Hub, what: &str, result: Result<T, String>) -> Option<T> {
        let before = self.0.remove(what);
        if let Err(reason) = &result {
            if before.as_ref() != Some(reason) {
                hub.report(Event::Unreadable {
                    what: Name::lossy(what),
                    reason: Name::lossy(&format!("it {reason}")),
                });
            }
            self.0.insert(what.into(), reason.clone());
        }
        result.ok()
    }
}
