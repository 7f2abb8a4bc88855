//! The `matmul` test: an fp32 matrix product whose every output is checked exactly.
//!
//! `product.rs` says why its planted error cannot be lost, and `gpu/matmul.rs` runs it on a card.

use std::hint::black_box;

use fleet_proto::Ending;

use super::{Descriptor, OnGpu, OnHost, Turn};
use crate::gpu::{Needs, ProductKind};
use crate::host::{Code, Cores, wrong_on_core};
use crate::product::{self, Format, Product, Shape, TILE};
use crate::round::Round;

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "An fp32 [matrix product](#matrix-products) of small integers, repeated for about \
              0.4 s",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(|_| Needs::product(ProductKind::OwnFp32)),
    on_host: Some(OnHost::Cores(on_cores)),
};

/// Small enough to stay in a core's own cache.
const HOST_SHAPE: Shape = Shape::one_tile(256);
/// How often each core repeats the product in a round.
const HOST_REPEATS: usize = 256;
/// No output can be this, so a product that was skipped cannot pass on the last one's outputs.
const NOT_AN_INTEGER: f32 = 0.5;

fn on_cores(cores: &Cores, code: Code, seed: u64) -> Result<Vec<Round>, Ending> {
    cores.on_each(|core| on_core(core, code, seed))
}

/// Each core makes its own inputs and answer, so that a bad one cannot spoil the others' results.
fn on_core(core: usize, code: Code, seed: u64) -> Round {
    let product = Product::new(Format::Fp32, HOST_SHAPE, seed);
    let a = product::matrix(product.a_seed, HOST_SHAPE.depth * TILE);
    let b = product::matrix(product.b_seed, HOST_SHAPE.depth * TILE);
    let mut c = vec![0.0; TILE * TILE];
    let truth = product.truth()[0];
    let planted_row = (seed % TILE as u64) as usize;

    let mut round = Round::default();
    for repeat in 0..HOST_REPEATS {
        c.fill(NOT_AN_INTEGER);
        code.multiply(black_box(&a), black_box(&b), &mut c);
        let sum = if repeat == 0 {
            let planted = product.plant(&mut c[planted_row * TILE..], planted_row, 0);
            let spoilt = code.sum_tile(&product, &c);
            let restored = product::without_planted(spoilt, planted, truth);
            round.planted(restored.is_some());
            restored.unwrap_or(spoilt)
        } else {
            code.sum_tile(&product, &c)
        };
        round.tally.checked += u64::from(sum.elements);
        round.tally.flops += HOST_SHAPE.flops();
        if sum.answer() != u64::from(truth) {
            round.wrong(wrong_on_core(core, truth.into(), sum.answer()));
        }
    }
    round
}
