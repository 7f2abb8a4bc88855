//! The inner loops of the host tests, in AVX2 and in portable code.
#![allow(unsafe_code, reason = "the vector boundary")]

use crate::chain;
use crate::product::{Product, TILE, TileSum};
use crate::sweep::Sweep;

/// The words in a cache line. A slice to sweep holds whole lines, and starts on one.
pub(crate) const LINE: usize = 8;

/// Is told of each wrong word: its number, what was expected and what was read.
pub(crate) type OnError<'a> = &'a mut dyn FnMut(u64, u64, u64);

/// Which loops to run. It can name AVX2 only on a processor that has it.
#[derive(Clone, Copy)]
pub(crate) struct Code {
    avx2: bool,
}

/// Calls the AVX2 twin of a function where that is chosen, and the portable one otherwise.
macro_rules! dispatch {
    ($code:expr, $avx2:expr, $portable:expr) => {{
        #[cfg(target_arch = "x86_64")]
        if $code.avx2 {
            // SAFETY: `avx2` is set only after the processor has reported AVX2 and FMA.
            return unsafe { $avx2 };
        }
        $portable
    }};
}

impl Code {
    /// The loops that run on any processor.
    pub const PORTABLE: Self = Self { avx2: false };

    /// The fastest loops that this processor can run.
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    /// Its name, as the report's `code_path` gives it.
    pub fn name(self) -> &'static str {
        if self.avx2 { "avx2" } else { "portable" }
    }

    /// Runs [`chain::digest`].
    pub fn digest(self, seed: u64, steps: u32, planted: bool) -> u32 {
        dispatch!(
            self,
            avx2::digest(seed, steps, planted),
            chain::digest(seed, steps, planted)
        )
    }

    /// Multiplies `a` and `b` into `c`, which is one tile.
    pub fn multiply(self, a: &[f32], b: &[f32], c: &mut [f32]) {
        dispatch!(
            self,
            avx2::multiply(a, b, c),
            multiply(a, b, c, |a, b, sum| a * b + sum)
        )
    }

    /// Runs [`Product::sum_tile`].
    pub fn sum_tile(self, product: &Product, outputs: &[f32]) -> TileSum {
        dispatch!(
            self,
            avx2::sum_tile(product, outputs),
            product.sum_tile(outputs)
        )
    }

    /// Sweeps `words`, whose first has the number `first_word`, and returns how many it did.
    pub fn sweep(
        self,
        sweep: &Sweep,
        first_word: u64,
        words: &mut [u64],
        on_error: OnError<'_>,
    ) -> u64 {
        dispatch!(
            self,
            avx2::sweep(sweep, first_word, words, on_error),
            sweep_portably(sweep, first_word, words, on_error)
        )
    }
}

fn sweep_portably(sweep: &Sweep, first_word: u64, words: &mut [u64], on_error: OnError<'_>) -> u64 {
    let mut done = 0;
    let visit = |(index, cell): (usize, &mut u64)| {
        let word = first_word + index as u64;
        let data = sweep.pattern.word(word);
        if let Some(background) = sweep.expect {
            let got = *cell;
            if got != data ^ background {
                on_error(word, data ^ background, got);
            }
        }
        if let Some(background) = sweep.write {
            *cell = data ^ background;
        }
        done += 1;
    };
    let cells = words.iter_mut().enumerate();
    if sweep.descending {
        cells.rev().for_each(visit);
    } else {
        cells.for_each(visit);
    }
    done
}

/// Works on blocks of 4 x 16 outputs, which fit the vector registers.
#[inline(always)]
fn multiply(a: &[f32], b: &[f32], c: &mut [f32], multiply_add: impl Fn(f32, f32, f32) -> f32) {
    let a = a.as_chunks::<TILE>().0;
    let b = b.as_chunks::<TILE>().0;
    for row in (0..TILE / 4).map(|block| 4 * block) {
        for column in (0..TILE / 16).map(|block| 16 * block) {
            let mut sums = [[0.0; 16]; 4];
            for (a_line, b_line) in a.iter().zip(b) {
                for (i, sums) in sums.iter_mut().enumerate() {
                    for (j, sum) in sums.iter_mut().enumerate() {
                        *sum = multiply_add(a_line[row + i], b_line[column + j], *sum);
                    }
                }
            }
            for (i, sums) in sums.iter().enumerate() {
                c[(row + i) * TILE + column..][..16].copy_from_slice(sums);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{LINE, OnError, Product, Sweep, TileSum, chain};

    /// The processor's own prefetcher stops at the end of a page, and the check leaves it less room
    /// to run ahead.
    const PREFETCH_BYTES: usize = 4096;

    #[target_feature(enable = "avx2,fma")]
    pub fn digest(seed: u64, steps: u32, planted: bool) -> u32 {
        chain::digest(seed, steps, planted)
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn multiply(a: &[f32], b: &[f32], c: &mut [f32]) {
        super::multiply(a, b, c, f32::mul_add);
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn sum_tile(product: &Product, outputs: &[f32]) -> TileSum {
        product.sum_tile(outputs)
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn sweep(sweep: &Sweep, first_word: u64, words: &mut [u64], on_error: OnError<'_>) -> u64 {
        let Ok(vectors) = bytemuck::try_cast_slice_mut::<u64, __m256i>(words) else {
            return 0;
        };
        let lines = vectors.as_chunks_mut::<2>().0;
        match (sweep.expect, sweep.write) {
            (None, _) => sweep_lines::<false, true>(sweep, first_word, lines, on_error),
            (_, None) => sweep_lines::<true, false>(sweep, first_word, lines, on_error),
            _ => sweep_lines::<true, true>(sweep, first_word, lines, on_error),
        }
    }

    /// AVX2 has no 64-bit multiply, so the pattern's product is kept up by addition.
    #[target_feature(enable = "avx2,fma")]
    fn sweep_lines<const CHECK: bool, const WRITE: bool>(
        sweep: &Sweep,
        first_word: u64,
        lines: &mut [[__m256i; 2]],
        on_error: OnError<'_>,
    ) -> u64 {
        let all = |value: u64| _mm256_set1_epi64x(value as i64);
        let expect = all(sweep.expect.unwrap_or(0));
        let write = all(sweep.write.unwrap_or(0));
        // A step of `usize::MAX` wraps round to go one line down.
        let (mut index, step) = if sweep.descending {
            (lines.len().wrapping_sub(1), usize::MAX)
        } else {
            (0, 1)
        };
        let word_of = |line: usize| first_word.wrapping_add(line.wrapping_mul(LINE) as u64);
        let start = word_of(index).wrapping_add(sweep.pattern.seed);
        let spreads: [u64; LINE] = std::array::from_fn(|lane| {
            start
                .wrapping_add(lane as u64)
                .wrapping_mul(sweep.pattern.spread)
        });
        let mut spreads: [__m256i; 2] = bytemuck::cast(spreads);
        let stride = all((step.wrapping_mul(LINE) as u64).wrapping_mul(sweep.pattern.spread));

        let mut done = 0;
        while let Some(line) = lines.get_mut(index) {
            let data =
                spreads.map(|spread| _mm256_xor_si256(spread, _mm256_srli_epi64::<32>(spread)));
            if CHECK {
                let ahead = line
                    .as_ptr()
                    .cast::<i8>()
                    .wrapping_add(step.wrapping_mul(PREFETCH_BYTES));
                _mm_prefetch::<_MM_HINT_T0>(ahead);
                let got = *line;
                let expected = data.map(|data| _mm256_xor_si256(data, expect));
                let wrong = _mm256_or_si256(
                    _mm256_xor_si256(got[0], expected[0]),
                    _mm256_xor_si256(got[1], expected[1]),
                );
                if _mm256_testz_si256(wrong, wrong) == 0 {
                    report(
                        word_of(index),
                        bytemuck::cast(expected),
                        bytemuck::cast(got),
                        on_error,
                    );
                }
            }
            if WRITE {
                for (cell, data) in line.iter_mut().zip(data) {
                    let next = _mm256_xor_si256(data, write);
                    if CHECK {
                        *cell = next;
                    } else {
                        // Nothing has read this line, so it is written past the cache.
                        // SAFETY: `cell` is an aligned, exclusive reference, and the fence below
                        // precedes any other use.
                        unsafe { _mm256_stream_si256(cell, next) };
                    }
                }
            }
            spreads = spreads.map(|spread| _mm256_add_epi64(spread, stride));
            index = index.wrapping_add(step);
            done += LINE as u64;
        }
        _mm_sfence();
        done
    }

    #[cold]
    #[inline(never)]
    fn report(first_word: u64, expected: [u64; LINE], got: [u64; LINE], on_error: OnError<'_>) {
        for lane in (0..LINE).filter(|&lane| expected[lane] != got[lane]) {
            on_error(first_word + lane as u64, expected[lane], got[lane]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pattern::Pattern;
    use crate::product::{self, Shape};

    #[test]
    fn both_paths_write_the_pattern_and_find_the_same_words_in_order() {
        for code in [Code::best(), Code::PORTABLE] {
            for descending in [false, true] {
                let mut map = memmap2::MmapMut::map_anon(4096).unwrap();
                let words: &mut [u64] = bytemuck::cast_slice_mut(&mut map);
                let pattern = Pattern::hashed(u64::MAX - 70);
                let first = 1 << 33;
                let sweep = |words: &mut [u64], expect, write| {
                    let sweep = Sweep {
                        words: 0..0,
                        descending,
                        pattern,
                        expect,
                        write,
                    };
                    let mut found = Vec::new();
                    let mut note = |word, expected, got| found.push((word - first, expected ^ got));
                    assert_eq!(code.sweep(&sweep, first, words, &mut note), 512);
                    found
                };
                sweep(words, None, Some(5));
                assert!(
                    words
                        .iter()
                        .zip(first..)
                        .all(|(value, word)| *value == pattern.word(word) ^ 5)
                );
                words[0] ^= 1;
                words[511] ^= 1 << 63;
                let mut wanted = vec![(0, 1), (511, 1 << 63)];
                wanted.rotate_left(descending.into());
                assert_eq!(sweep(words, Some(5), Some(!5)), wanted);
                assert_eq!(sweep(words, Some(!5), None), []);
            }
        }
    }

    #[test]
    fn both_paths_compute_the_known_answers() {
        for code in [Code::best(), Code::PORTABLE] {
            let known = chain::KNOWN_ANSWER;
            assert_eq!(code.digest(known.seed, known.steps, false), known.digest);
            let product = Product::new(product::Format::Fp32, Shape::one_tile(40), 3);
            let [a, b] =
                [product.a_seed, product.b_seed].map(|seed| product::matrix(seed, 40 * TILE));
            let mut c = vec![f32::NAN; TILE * TILE];
            code.multiply(&a, &b, &mut c);
            assert_eq!(
                code.sum_tile(&product, &c).answer(),
                u64::from(product.truth()[0])
            );
        }
    }
}
