//! The `vote` test: every SM or core runs the same chain of fp32 operations, which is in
//! `chain.rs`.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost. The same holds on the host.

use std::hint::black_box;

use fleet_proto::{Ending, Gpu};

use super::{Descriptor, OnGpu, OnHost, Turn};
use crate::chain;
use crate::gpu::{Module, Needs, Referee, VoteKernel};
use crate::host::{Code, Cores, wrong_on_core};
use crate::round::Round;

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A [vote](#votes) on a chain of fp32 operations whose inputs use every bit",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: Some(OnHost::Cores(on_cores)),
};

/// The length of the chain on a core.
const HOST_STEPS: u32 = 1 << 18;
/// Each core runs the chain this often, so that even a lone core has a majority.
const RUNS_PER_CORE: usize = 3;

fn needs(_: &Gpu) -> Needs {
    Needs::votes([VoteKernel {
        module: Module::VOTES,
        name: "vote_fp32".into(),
        referee: Referee::Host(|seed, steps| Code::best().digest(seed, steps, false)),
        first_steps: 8,
        most_steps: 1 << 17,
        flops_per_step: chain::flops(1),
    }])
}

/// The digests that one core gave in a round.
struct CoreResult {
    core: usize,
    digests: [u32; RUNS_PER_CORE],
    /// The digest of one more run, which had an error planted in it.
    planted: u32,
}

fn on_cores(cores: &Cores, code: Code, seed: u64) -> Result<Vec<Round>, Ending> {
    let results = cores.on_each(|core| {
        let run = |planted| code.digest(black_box(seed), HOST_STEPS, planted);
        CoreResult {
            core,
            digests: std::array::from_fn(|_| run(false)),
            planted: run(true),
        }
    })?;
    let referee = || Code::PORTABLE.digest(seed, HOST_STEPS, false);
    Ok(count(&results, referee))
}

/// Judges each core by the majority of all digests. With no majority, `referee` decides.
fn count(results: &[CoreResult], referee: impl Fn() -> u32) -> Vec<Round> {
    let mut digests: Vec<u32> = results.iter().flat_map(|result| result.digests).collect();
    digests.sort_unstable();
    let majority = digests
        .chunk_by(u32::eq)
        .find(|alike| 2 * alike.len() > digests.len());
    let right = majority.map_or_else(referee, |alike| alike[0]);
    results.iter().map(|result| judge(result, right)).collect()
}

fn judge(result: &CoreResult, right: u32) -> Round {
    let mut round = Round::default();
    round.planted(result.planted != right);
    round.tally.checked = RUNS_PER_CORE as u64;
    round.tally.flops = chain::flops(HOST_STEPS) * (RUNS_PER_CORE as u64 + 1);
    for digest in result.digests {
        if digest != right {
            round.wrong(wrong_on_core(result.core, right.into(), digest.into()));
        }
    }
    round
}

#[cfg(test)]
mod tests {
    use super::*;

    const REFEREES_DIGEST: u32 = 7;

    fn result(core: usize, digests: [u32; RUNS_PER_CORE]) -> CoreResult {
        CoreResult {
            core,
            digests,
            planted: 1,
        }
    }

    fn odd_cores(results: &[CoreResult]) -> Vec<u32> {
        count(results, || REFEREES_DIGEST)
            .iter()
            .flat_map(|round| &round.samples)
            .filter_map(|sample| sample.unit)
            .collect()
    }

    #[test]
    fn the_odd_core_is_named_and_a_tie_goes_to_the_referee() {
        let one_is_odd = [result(0, [5; 3]), result(4, [5, 6, 5]), result(9, [5; 3])];
        assert_eq!(odd_cores(&one_is_odd), [4]);
        let tie = [result(0, [5; 3]), result(1, [REFEREES_DIGEST; 3])];
        assert_eq!(odd_cores(&tie), [0, 0, 0]);
    }

    #[test]
    fn a_planted_run_that_agrees_with_the_others_is_not_caught() {
        let blind = CoreResult {
            planted: 5,
            ..result(0, [5; 3])
        };
        let rounds = count(&[blind], || REFEREES_DIGEST);
        assert_eq!(rounds[0].tally.planted_caught, 0);
    }
}
