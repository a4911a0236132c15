//! Version 1, byte for byte. Nodes that are upgraded one by one rely on it, so add lines and change none.

use zerocopy::IntoBytes;

use crate::frame::{DatagramHeader, cluster_hash};
use crate::fuzzing::{frame_samples, record_samples};
use crate::{Name, NodeId};

#[test]
fn every_frame_and_record_is_as_it_was() {
    let header = DatagramHeader::new(cluster_hash(&Name::lossy("default")), NodeId(2));
    let all = frame_samples().into_iter().chain(record_samples()).chain([header.as_bytes().into()]);
    let written: Vec<_> = all.map(|bytes| hex::encode(&bytes[..bytes.len().min(64)])).collect();
    assert!(written.iter().eq(include_str!("golden.txt").lines()), "{}", written.join("\n"));
}
