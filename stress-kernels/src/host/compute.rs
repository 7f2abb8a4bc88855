//! The checked compute load on the host's cores.

use std::hint::black_box;

use fleet_proto::{Ending, Miscompare, miscompare};

use super::code::Code;
use super::cores::Cores;
use crate::chain;
use crate::product::{self, Format, Product, Shape, TILE};
use crate::round::{Round, wrong_everywhere};

/// Small enough to stay in a core's own cache.
const SHAPE: Shape = Shape {
    row_tiles: 1,
    column_tiles: 1,
    depth: 256,
};
const PRODUCTS: usize = 256;
const STEPS: u32 = 1 << 18;
/// Three, so that even a lone core has a majority.
const BALLOTS: usize = 3;

fn wrong_on(core: usize, expected: u64, got: u64) -> Miscompare {
    Miscompare {
        site: miscompare::Site::Compute.into(),
        expected,
        got,
        unit: Some(core as u32),
        ..Miscompare::default()
    }
}

pub fn self_check(cores: &Cores, code: Code) -> Result<(), Ending> {
    let (seed, steps, truth) = chain::KNOWN_ANSWER;
    let answers = cores.on_each(|_| code.digest(black_box(seed), steps, false))?;
    if answers
        .iter()
        .all(|&answer| answer != truth && answer == answers[0])
    {
        return Err(wrong_everywhere(
            "every core gave the same wrong answer to the fp32 check",
        ));
    }
    Ok(())
}

pub fn matmul(cores: &Cores, code: Code, seed: u64) -> Result<Vec<Round>, Ending> {
    let product = Product::new(Format::Fp32, SHAPE, seed);
    cores.on_each(|core| {
        // Each core makes its own inputs and truth, so that a bad one cannot spoil the others' answers.
        let [a, b] =
            [product.a_seed, product.b_seed].map(|seed| product::matrix(seed, SHAPE.depth * TILE));
        let mut c = vec![0.0; TILE * TILE];
        let mut round = Round::default();
        let truth = product.truth()[0];
        for repeat in 0..PRODUCTS {
            c.fill(0.5);
            code.multiply(black_box(&a), black_box(&b), &mut c);
            let row = (seed % TILE as u64) as usize;
            let planted = (repeat == 0).then(|| product.plant(&mut c[row * TILE..], row, 0));
            let mut sum = code.sum_tile(&product, &c);
            if let Some(planted) = planted {
                let unplanted = product::without_planted(sum, planted, truth);
                round.planted(unplanted.is_some());
                sum = unplanted.unwrap_or(sum);
            }
            round.tally.checked += u64::from(sum.elements);
            round.tally.flops += SHAPE.flops();
            if sum.answer() != u64::from(truth) {
                round.wrong(wrong_on(core, truth.into(), sum.answer()));
            }
        }
        round
    })
}

pub fn vote(cores: &Cores, code: Code, seed: u64) -> Result<Vec<Round>, Ending> {
    let ballots = cores.on_each(|core| {
        let cast = |planted| code.digest(black_box(seed), STEPS, planted);
        (core, [false; BALLOTS].map(cast), cast(true))
    })?;
    Ok(count(&ballots, || {
        Code::PORTABLE.digest(seed, STEPS, false)
    }))
}

/// Each core's honest ballots and its planted one. With no majority, `referee` decides.
fn count(ballots: &[(usize, [u32; BALLOTS], u32)], referee: impl Fn() -> u32) -> Vec<Round> {
    let mut answers: Vec<u32> = ballots.iter().flat_map(|(_, honest, _)| *honest).collect();
    answers.sort_unstable();
    let majority = answers
        .chunk_by(u32::eq)
        .find(|alike| 2 * alike.len() > answers.len());
    let right = majority.map_or_else(referee, |alike| alike[0]);
    let judge = |&(core, honest, planted): &(usize, [u32; BALLOTS], u32)| {
        let mut round = Round::default();
        round.planted(planted != right);
        round.tally.checked = BALLOTS as u64;
        round.tally.flops = chain::flops(STEPS) * (BALLOTS as u64 + 1);
        for answer in honest.into_iter().filter(|&answer| answer != right) {
            round.wrong(wrong_on(core, right.into(), answer.into()));
        }
        round
    };
    ballots.iter().map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn odd_cores(ballots: &[(usize, [u32; BALLOTS], u32)]) -> Vec<u32> {
        count(ballots, || 7)
            .iter()
            .flat_map(|round| &round.samples)
            .filter_map(|sample| sample.unit)
            .collect()
    }

    #[test]
    fn the_odd_core_is_named_and_a_tie_goes_to_the_referee() {
        assert_eq!(
            odd_cores(&[(0, [5; 3], 1), (4, [5, 6, 5], 1), (9, [5; 3], 1)]),
            [4]
        );
        assert_eq!(odd_cores(&[(0, [5; 3], 1), (1, [7; 3], 1)]), [0, 0, 0]);
        assert_eq!(count(&[(0, [5; 3], 5)], || 7)[0].tally.planted_caught, 0);
    }
}
