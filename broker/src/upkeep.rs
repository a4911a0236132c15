//! Follows the key file and the names of peers. Either may block, so each has a thread.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabricast_actors::Hub;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::config::{Seeds, read_keys};
use crate::report::Status;
use crate::{Error, Event, Name, block_for};

const ROUND: Duration = Duration::from_secs(1);
/// Between two lookups of a name, while the node has peers and all is well.
const CALM: Duration = Duration::from_secs(10);

/// `cores` are those that the process had before the broker was pinned.
pub fn start(
    hub: &Arc<Hub>,
    key_file: Option<PathBuf>,
    seeds: Seeds,
    cores: Option<CpuSet>,
) -> Result<(), Error> {
    // A pipe gives its contents once.
    if let Some(path) = key_file.filter(|path| path.is_file()) {
        repeat(hub.clone(), cores, follow_keys(path))?;
    }
    if seeds.has_names() {
        repeat(hub.clone(), cores, follow_names(hub, seeds))?;
    }
    Ok(())
}

fn repeat(
    hub: Arc<Hub>,
    cores: Option<CpuSet>,
    mut work: impl FnMut(&Hub) + Send + 'static,
) -> Result<(), Error> {
    let run = move || {
        // If it fails, the thread shares the broker's core.
        let _ = cores.map(|cores| sched_setaffinity(None, &cores));
        while block_for(ROUND, hub.stopped()).is_none() {
            work(&hub);
        }
    };
    let thread = std::thread::Builder::new().name("fabricast-upkeep".into());
    thread.spawn(run).map(drop).map_err(Error::Thread)
}

fn follow_keys(path: PathBuf) -> impl FnMut(&Hub) {
    let mut complaints = Complaints::default();
    move |hub| {
        let failure = read_keys(&path).map(|keys| hub.set_keys(keys)).err();
        complaints.replace(hub, failure.map(|reason| (path.display().to_string(), reason)));
    }
}

fn follow_names(hub: &Hub, mut seeds: Seeds) -> impl FnMut(&Hub) + use<> {
    let (mut complaints, mut looked) = (Complaints::default(), Instant::now());
    complaints.replace(hub, seeds.failures());
    move |hub| {
        let is_calm = hub.health().status == Status::Healthy && !hub.nodes().is_empty();
        if !is_calm || looked.elapsed() >= CALM {
            looked = Instant::now();
            seeds.look_up_again();
            complaints.replace(hub, seeds.failures());
            hub.set_seeds(seeds.addresses());
        }
    }
}

/// What cannot be used, and why.
#[derive(Default)]
struct Complaints(BTreeSet<(String, String)>);

impl Complaints {
    /// Tells of those that are new.
    fn replace(&mut self, hub: &Hub, present: impl IntoIterator<Item = (String, String)>) {
        let before = std::mem::replace(&mut self.0, present.into_iter().collect());
        for (what, reason) in self.0.difference(&before) {
            let (what, reason) = (Name::lossy(what), Name::lossy(&format!("it {reason}")));
            hub.report(Event::Unreadable { what, reason });
        }
    }
}
