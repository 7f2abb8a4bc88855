//! Tries many cases on all cores, and prints the first few that went wrong.

use std::num::NonZero;
use std::panic::resume_unwind;
use std::thread;

use anyhow::Result;

/// How many misses of one kind are listed.
const MISSES_SHOWN: usize = 8;

/// What `work` gives for each case, in the order of the cases.
pub fn sweep<Case: Sync, Answer: Send>(
    cases: &[Case],
    work: impl Fn(&Case) -> Result<Answer> + Sync,
) -> Result<Vec<Answer>> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let cases_a_core = cases.len().div_ceil(cores).max(1);
    thread::scope(|scope| {
        let workers: Vec<_> = cases
            .chunks(cases_a_core)
            .map(|chunk| scope.spawn(|| chunk.iter().map(&work).collect::<Vec<_>>()))
            .collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}

/// Prints the first few misses under a heading, if there are any.
pub fn print_misses(heading: &str, misses: impl Iterator<Item = String>) {
    let misses: Vec<_> = misses.collect();
    if misses.is_empty() {
        return;
    }
    println!("  {heading}:");
    for miss in misses.iter().take(MISSES_SHOWN) {
        println!("    {miss}");
    }
    if misses.len() > MISSES_SHOWN {
        println!("    and {} more", misses.len() - MISSES_SHOWN);
    }
}

/// The first few names, and how many others there are.
pub fn in_short(names: &[&str]) -> String {
    const NAMES_SHOWN: usize = 3;

    match names.split_at_checked(NAMES_SHOWN) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}
