//! The tests. Each is one file in `catalogue/`, named after its value of [`Test`], that defines a
//! [`Descriptor`] called `DESCRIPTOR`.
//!
//! `build.rs` lists those files, so nothing here changes for a new test. A test's name and the
//! cards that it applies to are in `proto/src/test_kinds.rs`, because the planner needs them too.

use std::time::Duration;

use fleet_proto::{Ending, Gpu, Test};

use crate::gpu::{GpuTest, Needs, Setup};
use crate::host::{Code, Cores};
use crate::round::Round;
use crate::sweep::Planner;

/// How one test runs.
pub(crate) struct Descriptor {
    /// What one round does, in Markdown, for the table in `docs/tests.md`.
    pub summary: &'static str,
    /// When it runs, and for how much of the time.
    pub turn: Turn,
    /// How a round runs on a card.
    pub on_gpu: OnGpu,
    /// How a round runs on a host, if it does.
    pub on_host: Option<OnHost>,
}

/// A test's place in the schedule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Turn {
    /// It runs alone until the card is hot, and then gets as much time as all the shares together.
    Heater,
    /// It takes turns with the others, and gets time in proportion to this number. Most have 1.
    Share(u32),
    /// It runs after all the others, on all of a node's cards at once.
    Last {
        /// How long one round takes, so that the schedule can leave room for it.
        round_time: Duration,
    },
}

/// Says what must be loaded on a given card before the test can run.
pub(crate) type NeedsOf = fn(&Gpu) -> Needs;

/// Sets a test up on a card, before the card's memory is taken.
pub(crate) type Prepare = fn(&Setup<'_, '_>) -> Result<Box<dyn GpuTest>, Ending>;

/// How a round of a test runs on a card.
pub(crate) enum OnGpu {
    /// A round is these sweeps over all of the memory.
    Sweeps(Planner),
    /// A round is the product that it needs, or else each of its votes.
    Compute(NeedsOf),
    /// The test runs its own rounds.
    Custom {
        /// The shared kernels that it uses.
        needs: NeedsOf,
        /// Loads whatever else it uses.
        prepare: Prepare,
    },
    /// It runs between two cards, on a rig of its own.
    Pair,
}

/// Runs one round on every core, from a seed, and gives each core's part of the result.
pub(crate) type CoresRound = fn(&Cores, Code, u64) -> Result<Vec<Round>, Ending>;

/// How a round of a test runs on a host.
#[derive(Clone, Copy)]
pub(crate) enum OnHost {
    /// Each thread carries out these sweeps over its own region of memory.
    Sweeps(Planner),
    /// The round uses the cores alone.
    Cores(CoresRound),
}

/// Declares each file as a module, and matches each test with the descriptor in its file.
macro_rules! declare_tests {
    ($($module:ident => $test:ident,)*) => {
        $(pub(crate) mod $module;)*

        /// How a test runs. There is no descriptor for a test that only a newer coordinator knows.
        pub(crate) fn descriptor(test: Test) -> Option<&'static Descriptor> {
            match test { // A test that is "not covered" here lacks its file in `catalogue/`.
                Test::Unspecified => None,
                $(Test::$test => Some(&$module::DESCRIPTOR),)*
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/test_files.rs"));
with_test_files!(declare_tests);

/// What must be loaded on this card before the test can run.
pub(crate) fn needs(test: Test, gpu: &Gpu) -> Needs {
    match descriptor(test).map(|descriptor| &descriptor.on_gpu) {
        Some(OnGpu::Compute(needs) | OnGpu::Custom { needs, .. }) => needs(gpu),
        Some(OnGpu::Sweeps(_) | OnGpu::Pair) | None => Needs::default(),
    }
}

/// The test's place in the schedule. An unknown test gets a turn, and fails the task when it comes.
pub(crate) fn turn(test: Test) -> Turn {
    descriptor(test).map_or(Turn::Share(1), |descriptor| descriptor.turn)
}

/// What one round of the test does, in Markdown.
pub fn summary(test: Test) -> &'static str {
    descriptor(test).map_or("", |descriptor| descriptor.summary)
}

/// Whether the test has work of its own for a sanitizer to check on this card.
///
/// The heater and the pulses only run other tests' kernels, and those of cuBLAS are not ours.
pub fn has_own_kernels(test: Test, gpu: &Gpu) -> bool {
    matches!(turn(test), Turn::Share(_)) && !needs(test, gpu).is_product_by_cublas()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards() -> impl Iterator<Item = Gpu> {
        let targets = [50, 61, 70, 75, 80, 86, 89, 90, 100, 120];
        targets.into_iter().map(|target| Gpu {
            arch: format!("sm_{target}"),
            ..Gpu::default()
        })
    }

    #[test]
    fn each_descriptor_agrees_with_what_the_planner_knows() {
        for test in Test::all() {
            let descriptor = descriptor(test).unwrap();
            assert!(!descriptor.summary.is_empty(), "{test}");
            assert_ne!(descriptor.turn, Turn::Share(0), "{test}");
            assert_eq!(
                descriptor.on_host.is_some(),
                test.applies_to_host(),
                "{test}"
            );
            let is_pair = matches!(descriptor.on_gpu, OnGpu::Pair);
            assert_eq!(is_pair, test.needs_two_cards(), "{test}");
            let has_sweeps = matches!(descriptor.on_gpu, OnGpu::Sweeps(_))
                || matches!(descriptor.on_host, Some(OnHost::Sweeps(_)));
            assert!(!has_sweeps || test.sweeps_memory(), "{test}");
        }
    }

    #[test]
    fn a_compute_test_has_kernels_for_every_card_that_it_applies_to() {
        for gpu in cards() {
            for test in Test::all().filter(|test| test.applies_to(&gpu)) {
                let needs = needs(test, &gpu);
                if matches!(descriptor(test).unwrap().on_gpu, OnGpu::Compute(_)) {
                    let has_work = needs.product.is_some() || !needs.votes.is_empty();
                    assert!(has_work, "{test} has nothing to run on {}", gpu.arch);
                }
                for vote in needs.votes {
                    let entry = format!(".entry {}(", vote.name);
                    assert!(vote.module.ptx.contains(&entry), "{test} lacks {entry}");
                }
            }
        }
    }
}
