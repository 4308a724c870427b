//! `make soak`: as many histories as there is time for.

use std::{ops::Range, panic::catch_unwind, thread};

use parking_lot::Mutex;

use super::history::play;

pub fn play_all(seeds: Range<u64>, threads: usize) {
    let (queue, failed) = (Mutex::new(seeds.clone()), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                let next = || queue.lock().next();
                while let Some(seed) = next() {
                    if catch_unwind(|| play(seed)).is_err() {
                        println!("FAILED: replay with `make soak SEEDS={seed}..{}`", seed + 1);
                        failed.lock().push(seed);
                    }
                    if seed % 1000 == 999 {
                        println!("seed {} of {seeds:?}", seed + 1);
                    }
                }
            });
        }
    });
    assert_eq!(failed.into_inner(), [0; 0], "these seeds failed");
}

#[test]
#[ignore = "takes minutes; run it with `make soak`"]
fn every_history_keeps_every_rule() {
    let seeds = std::env::var("CAPVE_SEEDS").expect("run this with `make soak`");
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range such as 0..10000");
    play_all(
        first.parse().unwrap()..end.parse().unwrap(),
        thread::available_parallelism().unwrap().get(),
    );
}
