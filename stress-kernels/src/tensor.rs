//! What a warp hands in for a vote of `tensor.cuh`, worked out on the host in integers.

use fleet_proto::Test;

use crate::chain::{absorb, absorb_wide};
use crate::pattern::{mix, scramble};

const PRODUCTS: usize = 8;
/// Of one product before its sum is absorbed. Above this many, the steps of a vote are a multiple of it.
pub const MOST_REPEATS: u32 = 256;

/// How an `mma` instruction spreads its matrices over a warp's registers.
#[derive(Clone, Copy)]
pub enum Layout {
    /// Four products of 8 x 8 x 4, each on two groups of four lanes.
    QuadPairs,
    /// A group of four lanes shares a row of A or a column of B, in `depth` registers each. A has 8 or 16 rows.
    Groups { row_halves: usize, depth: usize },
}

#[derive(Clone, Copy)]
pub struct Tensor {
    pub test: Test,
    pub layout: Layout,
}

impl Tensor {
    /// Of an exact test. `None` where the card has no such tensor cores.
    pub fn of(test: Test, target: u32) -> Option<Self> {
        let layout = match (target, test) {
            (80.., Test::TensorFp64) => Layout::Groups {
                row_halves: 1,
                depth: 1,
            },
            (80.., Test::TensorFp16 | Test::TensorBf16 | Test::TensorTf32 | Test::TensorInt8)
            | (89.., Test::TensorFp8) => Layout::Groups {
                row_halves: 2,
                depth: 2,
            },
            (75.., Test::TensorFp16) => Layout::Groups {
                row_halves: 2,
                depth: 1,
            },
            (75.., Test::TensorInt8) => Layout::Groups {
                row_halves: 1,
                depth: 1,
            },
            (70.., Test::TensorFp16) => Layout::QuadPairs,
            _ => return None,
        };
        Some(Self { test, layout })
    }

    fn values_a_register(self) -> usize {
        match self.test {
            Test::TensorInt8 | Test::TensorFp8 => 4,
            Test::TensorTf32 | Test::TensorFp64 => 1,
            _ => 2,
        }
    }

    /// The numbers that the kernel makes of these random bits. Those that a register lacks are 0.
    fn values(self, bits: u32) -> [i32; 4] {
        let number = |sign_at: u32, digits_at: u32| {
            (16 + (bits >> digits_at & 15) as i32) * (1 - 2 * (bits >> sign_at & 1) as i32)
        };
        match self.test {
            Test::TensorInt8 => bits.to_le_bytes().map(|byte| (byte as i8).into()),
            Test::TensorFp8 => bits
                .to_le_bytes()
                .map(|byte| (8 + i32::from(byte & 7)) * (1 - 2 * i32::from(byte >> 7))),
            Test::TensorTf32 => [number(31, 19), 0, 0, 0],
            Test::TensorFp64 => [
                (1 << 20 | bits as i32 & 0xF_FFFF) * (1 - 2 * (bits >> 31) as i32),
                0,
                0,
                0,
            ],
            Test::TensorBf16 => [number(15, 3), number(31, 19), 0, 0],
            _ => [number(15, 6), number(31, 22), 0, 0],
        }
    }

    fn outputs(self) -> usize {
        match self.layout {
            Layout::QuadPairs => 8,
            Layout::Groups { row_halves, .. } => 2 * row_halves,
        }
    }

    /// The lane and register of A, and of B, whose products add up to one output of one lane.
    fn terms(self, lane: usize, output: usize) -> Vec<[usize; 4]> {
        match self.layout {
            Layout::QuadPairs => {
                let row = (lane & 1) + (output & 2) + lane / 16 * 4;
                let column = (output & 5) + (lane & 2);
                let holder = |index: usize| (lane & 12) + index % 4 + index / 4 * 16;
                (0..2)
                    .map(|register| [holder(row), register, holder(column), register])
                    .collect()
            }
            Layout::Groups { row_halves, depth } => {
                let column = lane % 4 * 2 + output % 2;
                let term = |term: usize| {
                    [
                        lane / 4 * 4 + term % 4,
                        term / 4 * row_halves + output / 2,
                        column * 4 + term % 4,
                        term / 4,
                    ]
                };
                (0..4 * depth).map(term).collect()
            }
        }
    }

    /// As the bits that an accumulator holds for it.
    fn absorb_sum(self, digest: u32, sum: i64) -> u32 {
        match self.test {
            Test::TensorInt8 => absorb(digest, sum as u32),
            Test::TensorFp64 => absorb_wide(digest, (sum as f64).to_bits()),
            _ => absorb(digest, (sum as f32).to_bits()),
        }
    }

    pub fn flops(self, steps: u32) -> u64 {
        (2 * PRODUCTS * 32 * self.outputs() * self.terms(0, 0).len() * self.values_a_register())
            as u64
            * u64::from(steps)
    }

    pub fn digest(self, seed: u64, steps: u32) -> u32 {
        let mut digests = [0; 32];
        let repeats = if self.test == Test::TensorFp8 {
            1
        } else {
            steps.clamp(1, MOST_REPEATS)
        };
        let terms: [Vec<_>; 32] = std::array::from_fn(|lane| {
            (0..self.outputs())
                .map(|output| self.terms(lane, output))
                .collect()
        });
        for done in (0..u64::from(steps)).step_by(repeats as usize) {
            let registers: [[_; 16]; 32] = std::array::from_fn(|lane| {
                let first = mix(seed.wrapping_add(lane as u64)).wrapping_add(done * 16);
                std::array::from_fn(|index| {
                    self.values(scramble(first.wrapping_add(index as u64)) as u32)
                })
            });
            for (digest, terms) in digests.iter_mut().zip(&terms) {
                for (product, terms) in (0..PRODUCTS)
                    .flat_map(|product| terms.iter().map(move |terms| (product, terms)))
                {
                    let dot = |&[a_lane, a, b_lane, b]: &[usize; 4]| {
                        let a = registers[a_lane][product / 4 * 4 + a];
                        let b = registers[b_lane][8 + product % 4 * 2 + b];
                        a.into_iter()
                            .zip(b)
                            .map(|(a, b)| i64::from(a) * i64::from(b))
                            .sum::<i64>()
                    };
                    *digest = self.absorb_sum(
                        *digest,
                        terms.iter().map(dot).sum::<i64>() * i64::from(repeats),
                    );
                }
            }
        }
        digests.into_iter().fold(0, u32::wrapping_add)
    }
}
