//! The fault run: a cluster under mixed load meets a seeded series of faults, and a checker then compares what its
//! clients were told with what its upstreams did.
//!
//! `TOOLWAY_FAULTS` sets how many faults there are, `TOOLWAY_FAULT` keeps only those with a word in their name, and
//! `TOOLWAY_SEED` chooses their order and the clients' requests.

mod checker;
mod client;
mod load;
mod neighbours;
mod nemesis;
mod peers;
mod stage;

use std::{env, sync::Arc};

use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use self::{load::Load, nemesis::Fault, stage::Stage};

/// Returns the faults in random order. Every kind comes once before any is repeated.
fn schedule(random: &mut StdRng) -> Vec<Fault> {
    let word = env::var("TOOLWAY_FAULT").unwrap_or_default();
    let mut kinds: Vec<_> = Fault::ALL.into_iter().filter(|fault| format!("{fault:?}").contains(&word)).collect();
    assert!(!kinds.is_empty(), "no fault has `{word}` in its name; there are {:?}", Fault::ALL);
    let count = env::var("TOOLWAY_FAULTS").map_or(kinds.len(), |count| count.parse().unwrap());
    let shuffled = || {
        kinds.shuffle(random);
        kinds.clone()
    };
    std::iter::repeat_with(shuffled).flatten().take(count).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_repeated_or_misdelivered_while_everything_fails() {
    let seed = env::var("TOOLWAY_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = StdRng::seed_from_u64(seed);
    let faults = schedule(&mut random);
    let mut stage = Stage::set().await;
    let load = Load::start(&stage, &mut random);
    load.await_progress().await;
    for pair in faults.chunks(2) {
        println!("{pair:?}");
        stage.inflict(pair, &mut random).await;
        load.await_progress().await;
    }
    let mut history = Arc::into_inner(load.finish().await).unwrap().into_inner().unwrap();
    history.calls.append(&mut stage.greedy_calls);
    let violations = checker::check(&stage, &history, &faults).await;
    let (unconfirmed, quiet_calls) = (stage.relay.unconfirmed(), stage.quiet.calls());
    println!(
        "Seed {seed}, {} faults, {unconfirmed} commits unconfirmed, {quiet_calls} quiet calls: {history}",
        faults.len()
    );
    assert!(violations.is_empty(), "{} violations:\n{:.20000}", violations.len(), violations.join("\n"));
}
