//! The host's model of the tensor cores, which works out the answer to a vote of `cuda/tensor.cuh`.
//!
//! The inputs are integers, so small that every sum is exact in any order. The model computes in
//! integers alone. Each number format is described in the file of its test.

use crate::digest::{self, absorb, first_value};
use crate::pattern::scramble;

const LANES: usize = digest::LANES as usize;
/// A step multiplies each of two fragments of A with each of four of B. A lane has four registers
/// for a fragment of A and two for one of B, though not every instruction reads them all.
const A_FRAGMENTS: usize = 2;
const B_FRAGMENTS: usize = 4;
const A_REGISTERS: usize = 4;
const B_REGISTERS: usize = 2;
const PRODUCTS: usize = A_FRAGMENTS * B_FRAGMENTS;
/// A lane's registers are filled with the fragments of A first, and then those of B.
const FIRST_B_REGISTER: usize = A_FRAGMENTS * A_REGISTERS;
const REGISTERS: usize = FIRST_B_REGISTER + B_FRAGMENTS * B_REGISTERS;

/// A kernel adds the same product up at most this often before it makes new inputs. Above this
/// many, the steps of a vote must be a multiple of it.
pub(crate) const MOST_REPEATS: u32 = 256;

/// The numbers in one register. Those that its format has no room for are 0.
type Register = [i32; 4];

/// One number format of the tensor cores.
pub(crate) struct TensorFormat {
    /// The name of its kernel with exact sums.
    pub kernel: &'static str,
    /// The layout of its instruction on a card with this compute capability, if that has one.
    pub layout: fn(u32) -> Option<Layout>,
    /// How many numbers one register holds.
    pub values_per_register: usize,
    /// The numbers that the kernel makes of 32 random bits.
    pub values: fn(u32) -> Register,
    /// Takes a sum into a digest, as the bits that an accumulator holds for it.
    pub absorb_sum: fn(u32, i64) -> u32,
    /// How often a product can be added up and stay exact.
    pub most_repeats: u32,
}

/// The magnitude, which is negative if `sign_bit` is 1.
pub(crate) fn with_sign(magnitude: u32, sign_bit: u32) -> i32 {
    magnitude as i32 * (1 - 2 * sign_bit as i32)
}

/// An integer from 16 to 31 with either sign, from the sign bit and the four top bits of the
/// fraction, which lie at these places in `bits`.
pub(crate) fn small_integer(bits: u32, sign_at: u32, fraction_at: u32) -> i32 {
    with_sign(16 + (bits >> fraction_at & 15), bits >> sign_at & 1)
}

/// Takes a sum into a digest as the bits of an fp32 accumulator.
pub(crate) fn absorb_fp32(digest: u32, sum: i64) -> u32 {
    absorb(digest, (sum as f32).to_bits())
}

/// How an `mma` instruction spreads its matrices over a warp's registers.
///
/// The PTX manual draws each, under "Matrix fragments".
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// Volta's: four products of 8 x 8 x 4, each on two groups of four lanes.
    QuadPairs,
    /// A group of four lanes shares a row of A or a column of B.
    Groups {
        /// A has 8 rows if this is 1, and 16 if it is 2.
        row_halves: usize,
        /// How many registers each lane has for a row or a column.
        depth: usize,
    },
}

/// A register of one lane, counted within a fragment.
struct Operand {
    lane: usize,
    register: usize,
}

/// Two registers whose dot product is part of an output.
struct Term {
    a: Operand,
    b: Operand,
}

impl Layout {
    /// The instructions of Ampere and later that take four registers of A and two of B.
    pub const WIDE: Self = Self::Groups {
        row_halves: 2,
        depth: 2,
    };
    /// The instructions that take one register of A and one of B.
    pub const NARROW: Self = Self::Groups {
        row_halves: 1,
        depth: 1,
    };

    /// How many outputs of a product each lane holds.
    fn outputs(self) -> usize {
        match self {
            Self::QuadPairs => 8,
            Self::Groups { row_halves, .. } => 2 * row_halves,
        }
    }

    /// The terms that add up to one output of one lane.
    fn terms(self, lane: usize, output: usize) -> Vec<Term> {
        let mut terms = Vec::new();
        match self {
            Self::QuadPairs => {
                let row = (lane & 1) + (output & 2) + lane / 16 * 4;
                let column = (output & 5) + (lane & 2);
                let lane_holding = |line: usize| (lane & 12) + line % 4 + line / 4 * 16;
                for register in 0..2 {
                    terms.push(Term {
                        a: Operand {
                            lane: lane_holding(row),
                            register,
                        },
                        b: Operand {
                            lane: lane_holding(column),
                            register,
                        },
                    });
                }
            }
            Self::Groups { row_halves, depth } => {
                let row_group = lane / 4;
                let column_group = lane % 4 * 2 + output % 2;
                for layer in 0..depth {
                    for member in 0..4 {
                        terms.push(Term {
                            a: Operand {
                                lane: row_group * 4 + member,
                                register: layer * row_halves + output / 2,
                            },
                            b: Operand {
                                lane: column_group * 4 + member,
                                register: layer,
                            },
                        });
                    }
                }
            }
        }
        terms
    }
}

/// One format's instruction on one kind of card.
#[derive(Clone, Copy)]
pub(crate) struct Tensor {
    format: &'static TensorFormat,
    layout: Layout,
}

impl Tensor {
    /// The instruction on a card with this compute capability, if it has one.
    pub fn new(format: &'static TensorFormat, target: u32) -> Option<Self> {
        let layout = (format.layout)(target)?;
        Some(Self { format, layout })
    }

    /// The operations of one warp in one step. A multiply-add counts as two.
    pub fn flops_per_step(self) -> u64 {
        let outputs = PRODUCTS * LANES * self.layout.outputs();
        let multiply_adds = self.layout.terms(0, 0).len() * self.format.values_per_register;
        (2 * outputs * multiply_adds) as u64
    }

    /// What a warp hands in after this many steps.
    pub fn digest(self, seed: u64, steps: u32) -> u32 {
        let repeats = steps.clamp(1, self.format.most_repeats);
        let terms_by_lane: [Vec<Vec<Term>>; LANES] = std::array::from_fn(|lane| {
            let outputs = 0..self.layout.outputs();
            outputs
                .map(|output| self.layout.terms(lane, output))
                .collect()
        });

        let mut digests = [0; LANES];
        for steps_done in (0..u64::from(steps)).step_by(repeats as usize) {
            let registers = self.registers(seed, steps_done);
            for (digest, terms_by_output) in digests.iter_mut().zip(&terms_by_lane) {
                for product in 0..PRODUCTS {
                    for terms in terms_by_output {
                        let sum = output(&registers, product, terms) * i64::from(repeats);
                        *digest = (self.format.absorb_sum)(*digest, sum);
                    }
                }
            }
        }
        digests.into_iter().fold(0, u32::wrapping_add)
    }

    /// The inputs that each lane makes for the repeats that follow `steps_done`.
    fn registers(self, seed: u64, steps_done: u64) -> [[Register; REGISTERS]; LANES] {
        std::array::from_fn(|lane| {
            let first = first_value(seed, lane as u64).wrapping_add(steps_done * REGISTERS as u64);
            std::array::from_fn(|register| {
                let bits = scramble(first.wrapping_add(register as u64)) as u32;
                (self.format.values)(bits)
            })
        })
    }
}

/// One output of one of a step's products.
fn output(registers: &[[Register; REGISTERS]; LANES], product: usize, terms: &[Term]) -> i64 {
    let a_fragment = product / B_FRAGMENTS * A_REGISTERS;
    let b_fragment = FIRST_B_REGISTER + product % B_FRAGMENTS * B_REGISTERS;
    let mut sum = 0;
    for term in terms {
        let a_values = registers[term.a.lane][a_fragment + term.a.register];
        let b_values = registers[term.b.lane][b_fragment + term.b.register];
        for (a, b) in a_values.into_iter().zip(b_values) {
            sum += i64::from(a) * i64::from(b);
        }
    }
    sum
}
