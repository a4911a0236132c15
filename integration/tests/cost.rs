//! Guards the instructions for each message, which unlike times are the same on every run.

use std::path::Path;

use fabricast_integration::cost::{BUDGETS, Job};

fn instructions(job: Job) -> f64 {
    let debug = Path::new(env!("CARGO_BIN_EXE_cost"));
    let release = debug.ancestors().nth(2).unwrap().join("release/cost");
    job.instructions_per_message(&release).unwrap()
}

#[test]
#[ignore = "needs valgrind and a release build: ./x test"]
fn a_message_costs_no_more_instructions_than_its_budget() {
    for (job, budget) in BUDGETS {
        let counted = instructions(job);
        assert!(counted <= budget, "{job:?}: {counted}");
    }
}

#[test]
#[ignore = "needs valgrind and a release build: ./x test"]
fn other_topics_and_patterns_cost_a_message_nothing() {
    let [alone, among_many] = [Job::Lone, Job::LoneAmongMany].map(instructions);
    assert!(among_many < 1.02 * alone, "{alone} and {among_many}");
}

#[test]
#[ignore = "needs valgrind and a release build: ./x test"]
fn sixty_four_subscribers_cost_a_publisher_less_than_twice_what_two_do() {
    let [two, many] = [Job::ServeTwo, Job::ServeSixtyFour].map(instructions);
    assert!(many < 2.0 * two, "{two} and {many}");
}
