//! Each fuzz target, on seeded changes of sound input.

use std::panic::catch_unwind;

use fabricast_integration::fuzz::{TARGETS, mutate};

#[test]
fn no_parser_or_node_panics_on_changed_input() {
    for target in TARGETS {
        let (samples, mut random) = ((target.samples)(), fastrand::Rng::with_seed(1));
        for sample in samples.iter().cycle().take(if target.name == "node" { 2000 } else { 20_000 })
        {
            let mut input = sample.clone();
            mutate(&mut input, &mut random);
            assert!(catch_unwind(|| (target.run)(&input)).is_ok(), "{}: {input:?}", target.name);
        }
    }
}
