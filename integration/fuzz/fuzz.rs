//! Runs the target that `TARGET` names. `./x fuzz` starts it.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("TARGET").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| fabricast_integration::fuzz::run(&TARGET, bytes));
