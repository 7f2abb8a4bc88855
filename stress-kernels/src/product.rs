//! The inputs of the matrix product, and its true checksums, worked out in integers alone.
//!
//! The check is Freivalds': each tile of the output is summed with a random weight for each row and
//! each column. The host can get the same sum from the inputs, without doing the product.
//!
//! The planted error cannot be lost, however many products a round has. It is put into the last
//! one, just before that is checked. The output that is off by 1 moves its tile's checksum by a
//! product of two odd weights, which is never 0. The output whose last bit is flipped is no longer
//! an integer, since every sum lies far below 2^23.

use bytemuck::{Pod, Zeroable};

use crate::pattern::{derive, mix};

/// The output is made and checked in squares with this many elements on a side.
pub(crate) const TILE: usize = 128;

/// How the inputs are held. The outputs are always fp32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Format {
    /// Our own kernels take this.
    Fp32,
    /// cuBLAS takes this in the `cublas` test.
    Bf16,
    /// cuBLAS takes this, as e4m3, in the `tensor-fp8` test.
    Fp8,
}

impl Format {
    /// The size of one input.
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp32 => 4,
            Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }

    /// Inputs lie from minus this up to one less than this.
    fn magnitude(self) -> i32 {
        if self == Self::Fp8 { 8 } else { 64 }
    }

    /// The most products that one sum may have, and still be exact.
    pub fn max_depth(self) -> usize {
        match self {
            // Even the worst sum stays within 2^24.
            Self::Fp32 => 4096,
            // Deep enough that the check takes a twentieth of the time. The signs are random, so by
            // Hoeffding's bound fewer than one sum in 10^50 reaches 2^23.
            Self::Bf16 => 16_384,
            // Hopper keeps only 13 bits of an fp8 sum.
            Self::Fp8 => 128,
        }
    }
}

/// The size of a product, in which `c[m][n]` is the sum over k of `a[k][m] * b[k][n]`.
///
/// The inputs lie in memory tile by tile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    /// The height of the output, in tiles.
    pub row_tiles: usize,
    /// The width of the output, in tiles.
    pub column_tiles: usize,
    /// How many terms each output is the sum of.
    pub depth: usize,
}

impl Shape {
    /// A product whose output is a single tile.
    pub const fn one_tile(depth: usize) -> Self {
        Self {
            row_tiles: 1,
            column_tiles: 1,
            depth,
        }
    }

    /// How many tiles the output has.
    pub fn tiles(self) -> usize {
        self.row_tiles * self.column_tiles
    }

    /// The operations of one product. A multiply-add counts as two.
    pub fn flops(self) -> u64 {
        (2 * self.tiles() * TILE * TILE * self.depth) as u64
    }
}

/// What the check makes of one tile of the output. `matmul.cu` has the same layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub(crate) struct TileSum {
    /// The weighted sum of the outputs, modulo 2^32.
    pub checksum: u32,
    /// How many outputs are not exactly an integer. The checksum would round their errors away.
    pub fractions: u32,
    /// The SM that made the tile, or all ones if its block was moved to another on the way.
    pub sm: u32,
    /// How many outputs were checked.
    pub elements: u32,
}

impl TileSum {
    /// The checksum and the count of fractions in one word, or all ones if outputs were left out.
    pub fn answer(self) -> u64 {
        let whole = self.elements as usize == TILE * TILE;
        if whole {
            u64::from(self.fractions) << 32 | u64::from(self.checksum)
        } else {
            !0
        }
    }
}

/// One product, whose inputs and weights all follow from seeds.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    /// How its inputs are held.
    pub format: Format,
    /// Its size.
    pub shape: Shape,
    /// The seed of the first input.
    pub a_seed: u64,
    /// The seed of the second input.
    pub b_seed: u64,
    /// The seed of the weights of the rows.
    pub row_seed: u64,
    /// The seed of the weights of the columns.
    pub column_seed: u64,
}

/// Four neighbouring elements of an input, which come from one hash.
fn quad(format: Format, seed: u64, index: usize) -> [i32; 4] {
    let magnitude = format.magnitude();
    let bits = mix(seed.wrapping_add(index as u64));
    [0, 16, 32, 48].map(|shift| ((bits >> shift) as i32 & (2 * magnitude - 1)) - magnitude)
}

/// The weight of a row or a column. It is odd, so that no single wrong output can vanish modulo
/// 2^32.
fn weight(seed: u64, index: usize) -> u32 {
    mix(seed.wrapping_add(index as u64)) as u32 | 1
}

fn weights(seed: u64, tiles: usize) -> Vec<u32> {
    (0..tiles * TILE).map(|index| weight(seed, index)).collect()
}

/// An fp32 input, as it lies in memory.
pub(crate) fn matrix(seed: u64, elements: usize) -> Vec<f32> {
    (0..elements / 4)
        .flat_map(|index| quad(Format::Fp32, seed, index))
        .map(|value| value as f32)
        .collect()
}

fn dot(left: impl IntoIterator<Item = u32>, right: &[u32]) -> u32 {
    left.into_iter().zip(right).fold(0, |sum, (left, right)| {
        sum.wrapping_add(left.wrapping_mul(*right))
    })
}

/// For each tile of a matrix, the weighted sum of each of its `depth` lines.
fn weighted_lines(format: Format, seed: u64, weights: &[u32], depth: usize) -> Vec<Vec<u32>> {
    let mut tiles = Vec::new();
    for (tile, tile_weights) in weights.chunks_exact(TILE).enumerate() {
        let first_line = tile * depth;
        let lines = first_line..first_line + depth;
        tiles.push(
            lines
                .map(|line| weighted_line(format, seed, line, tile_weights))
                .collect(),
        );
    }
    tiles
}

fn weighted_line(format: Format, seed: u64, line: usize, weights: &[u32]) -> u32 {
    let first_quad = line * TILE / 4;
    let mut sum = 0u32;
    for (offset, quad_weights) in weights.chunks_exact(4).enumerate() {
        let values = quad(format, seed, first_quad + offset).map(|value| value as u32);
        sum = sum.wrapping_add(dot(values, quad_weights));
    }
    sum
}

impl Product {
    /// The product that this seed gives.
    pub fn new(format: Format, shape: Shape, seed: u64) -> Self {
        Self {
            format,
            shape,
            a_seed: derive(seed, 1),
            b_seed: derive(seed, 2),
            row_seed: derive(seed, 3),
            column_seed: derive(seed, 4),
        }
    }

    /// The checksum of each tile, row by row. It costs far less than the product.
    pub fn truth(&self) -> Vec<u32> {
        let row_weights = weights(self.row_seed, self.shape.row_tiles);
        let column_weights = weights(self.column_seed, self.shape.column_tiles);
        let rows = weighted_lines(self.format, self.a_seed, &row_weights, self.shape.depth);
        let columns = weighted_lines(self.format, self.b_seed, &column_weights, self.shape.depth);
        let mut checksums = Vec::with_capacity(self.shape.tiles());
        for row in &rows {
            for column in &columns {
                checksums.push(dot(row.iter().copied(), column));
            }
        }
        checksums
    }

    /// Spoils two neighbouring outputs in the smallest ways: one is off by 1, one by its last bit.
    /// Returns what that adds to the answer of their tile.
    pub fn plant(&self, outputs: &mut [f32], row: usize, column: usize) -> TileSum {
        outputs[0] += 1.0;
        outputs[1] = f32::from_bits(outputs[1].to_bits() ^ 1);
        let checksum = weight(self.row_seed, row).wrapping_mul(weight(self.column_seed, column));
        TileSum {
            checksum,
            fractions: 1,
            ..TileSum::default()
        }
    }

    /// The host's copy of `matmul_check` in `cuda/matmul.cu`, for a product of one tile.
    #[inline(always)]
    pub fn sum_tile(&self, outputs: &[f32]) -> TileSum {
        let mut sum = TileSum::default();
        let columns = weights(self.column_seed, 1);
        for (row, line) in outputs.chunks_exact(TILE).enumerate() {
            let line_sum = dot(line.iter().map(|&value| value as i32 as u32), &columns);
            sum.checksum = sum
                .checksum
                .wrapping_add(line_sum.wrapping_mul(weight(self.row_seed, row)));
            sum.fractions += line
                .iter()
                .filter(|&&value| (value as i32 as f32).to_bits() != value.to_bits())
                .count() as u32;
            sum.elements += TILE as u32;
        }
        sum
    }
}

/// Takes a planted error back out of a tile's sum. `None` if the check did not see all of it.
pub(crate) fn without_planted(sum: TileSum, planted: TileSum, truth: u32) -> Option<TileSum> {
    if sum.checksum == truth {
        return None;
    }
    let fractions = sum.fractions.checked_sub(planted.fractions)?;
    Some(TileSum {
        checksum: sum.checksum.wrapping_sub(planted.checksum),
        fractions,
        ..sum
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn multiplied(depth: usize) -> (Product, Vec<f32>) {
        let product = Product::new(Format::Fp32, Shape::one_tile(depth), 9);
        let a = matrix(product.a_seed, depth * TILE);
        let b = matrix(product.b_seed, depth * TILE);
        let output = |at: usize| {
            (0..depth).fold(0.0, |sum, k| {
                sum + a[k * TILE + at / TILE] * b[k * TILE + at % TILE]
            })
        };
        (product, (0..TILE * TILE).map(output).collect())
    }

    #[test]
    fn the_deepest_product_is_exact() {
        let (product, outputs) = multiplied(Format::Fp32.max_depth());
        assert_eq!(
            product.sum_tile(&outputs).answer(),
            u64::from(product.truth()[0])
        );
    }

    #[test]
    fn every_flipped_bit_and_nan_is_seen() {
        let (product, outputs) = multiplied(16);
        let right = u64::from(product.truth()[0]);
        let flipped = (0..32).map(|bit| f32::from_bits(outputs[777].to_bits() ^ 1 << bit));
        for spoilt in flipped.chain([f32::NAN]) {
            let mut outputs = outputs.clone();
            outputs[777] = spoilt;
            assert_ne!(product.sum_tile(&outputs).answer(), right, "{spoilt}");
        }
    }

    #[test]
    fn an_error_planted_on_any_output_is_seen() {
        let (product, mut outputs) = multiplied(16);
        let mut random = fastrand::Rng::with_seed(1);
        let mut values = vec![0, -1, 1];
        values.resize_with(300, || random.i32(1 - (1 << 23)..1 << 23));
        for value in values {
            outputs[..2].fill(value as f32);
            let clean = product.sum_tile(&outputs);
            let planted = product.plant(&mut outputs, 0, 0);
            assert_eq!(
                without_planted(product.sum_tile(&outputs), planted, clean.checksum),
                Some(clean),
                "{value}"
            );
        }
    }

    #[test]
    fn a_planted_error_comes_out_again_only_if_it_was_seen() {
        let (product, mut outputs) = multiplied(16);
        let clean = product.sum_tile(&outputs);
        let truth = product.truth()[0];
        let planted = product.plant(&mut outputs[3 * TILE + 6..], 3, 6);
        assert_eq!(
            without_planted(product.sum_tile(&outputs), planted, truth),
            Some(clean)
        );
        assert_eq!(without_planted(clean, planted, truth), None);
    }
}
