//! Every crate that the workspace builds with may be used under a permissive licence.

use std::process::Command;

use spdx::{Expression, LicenseReq, ParseMode};

const ALLOWED: [&str; 8] =
    ["MIT", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "ISC", "Unicode-3.0", "Zlib"];

fn is_allowed(licence: &str) -> bool {
    let is_listed = |it: &LicenseReq| it.license.id().is_some_and(|id| ALLOWED.contains(&id.name));
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|it| it.evaluate(is_listed))
}

#[test]
fn every_dependency_has_a_permissive_licence() {
    let arguments =
        "tree --offline --locked --workspace --all-features --prefix none --format {p}|{l}";
    let output = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    let crates: Vec<_> = tree.lines().filter_map(|line| line.split_once('|')).collect();
    let refused =
        crates.iter().filter(|(_, licence)| !is_allowed(licence.trim_end_matches(" (*)")));
    // It has the MIT licence as a file, and does not name it.
    assert_eq!(refused.collect::<Vec<_>>(), [&("rdma-sys v0.3.0", "")]);
}
