//! The exactly checked matrix product, which is also the heater.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fleet_proto::{Ending, Miscompare, miscompare};

use super::LONGEST_LAUNCH;
use super::card::{Card, Kernel};
use super::memory::CardMemory;
use crate::product::{self, MAX_DEPTH, Product, Shape, TILE, TileSum};
use crate::round::{Round, unproven, wrong_everywhere};

const PTX: &str = include_str!("../../ptx/matmul.ptx");
const THREADS: u32 = 256;
const MAX_TILES_A_SIDE: usize = 32;
const MAX_REPEATS: usize = 128;
/// A round repeats its product for about this long, so that the card seldom waits for the host.
const ROUND_TIME: Duration = Duration::from_millis(400);
/// SMs share parts in pairs, so one wrong answer has to come from more than two to clear the hardware.
const SMS_FOR_EVERYWHERE: usize = 4;

pub struct Matmul {
    /// Inputs, product and check.
    kernels: [Kernel; 3],
    sm_count: usize,
    shape: Shape,
    repeats: usize,
    last_product_time: Duration,
}

/// Where the matrices lie within a borrowed slice.
struct Layout {
    a: u64,
    b: u64,
    c: u64,
    sums: u64,
    end: u64,
}

impl Layout {
    fn new(shape: Shape, a: u64) -> Self {
        let floats = |count: usize| 4 * count as u64;
        let b = a + floats(shape.depth * shape.row_tiles * TILE);
        let c = b + floats(shape.depth * shape.column_tiles * TILE);
        let sums = c + floats(shape.tiles() * TILE * TILE);
        Self { a, b, c, sums, end: sums + (MAX_REPEATS * shape.tiles() * size_of::<TileSum>()) as u64 }
    }

    /// The address, number of elements and seed of each input.
    fn inputs(&self, product: &Product) -> [(u64, usize, u64); 2] {
        let elements = |start: u64, end: u64| (end - start) as usize / 4;
        [
            (self.a, elements(self.a, self.b), product.a_seed),
            (self.b, elements(self.b, self.c), product.b_seed),
        ]
    }
}

impl Matmul {
    pub fn load(card: &Card<'_>) -> Result<Self, Ending> {
        Ok(Self {
            kernels: card.load(PTX, [c"matmul_inputs", c"matmul_product", c"matmul_check"])?,
            sm_count: card.sm_count()? as usize,
            shape: Shape { row_tiles: 1, column_tiles: 1, depth: 16 },
            repeats: 2,
            last_product_time: Duration::ZERO,
        })
    }

    /// Doubles the product, checking each one, until a launch is long enough or nothing larger fits.
    pub fn calibrate(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let mut found = Round::default();
        while let Some(larger) = larger(self.shape, memory.arena.largest_chunk_bytes()) {
            self.shape = larger;
            found.merge(self.round(memory, seed)?);
            if 2 * self.last_product_time > LONGEST_LAUNCH {
                break;
            }
        }
        self.repeats = (ROUND_TIME.div_duration_f32(self.last_product_time) as usize).clamp(2, MAX_REPEATS);
        Ok(found)
    }

    pub fn round(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let product = Product::new(self.shape, seed);
        let slice = memory.arena.borrow(Layout::new(self.shape, 0).end, seed)?;
        let (layout, card) = (Layout::new(self.shape, slice.address), &mut memory.card);

        let mut round = Round::default();
        let (computed, truth) = std::thread::scope(|scope| {
            let truth = std::thread::Builder::new().spawn_scoped(scope, || product.truth());
            (
                self.compute(card, &product, &layout, &mut round),
                truth.ok().and_then(|truth| truth.join().ok()),
            )
        });
        let (mut sums, planted_at, planted) = computed?;
        let truth = truth.ok_or_else(|| unproven("the host could not work out the true product"))?;

        let unplanted = product::without_planted(sums[planted_at], planted, truth[planted_at % truth.len()]);
        round.planted(unplanted.is_some());
        sums[planted_at] = unplanted.unwrap_or(sums[planted_at]);
        let wrong =
            sums.iter().zip(truth.iter().cycle()).filter(|(sum, truth)| sum.answer() != u64::from(**truth));
        let wrong: Vec<_> = wrong.collect();
        round.tally.checked = sums.iter().map(|sum| u64::from(sum.elements)).sum();
        round.tally.flops = self.shape.flops() * self.repeats as u64;

        // With a wrong input, the SMs that multiplied it did nothing wrong, and nor did the driver.
        let inputs_intact = wrong.is_empty() || inputs_intact(card, &product, &layout)?;
        for (sum, truth) in &wrong {
            let unit = Some(sum.sm).filter(|&sm| inputs_intact && sm != u32::MAX);
            let site = miscompare::Site::Compute.into();
            round.wrong(Miscompare {
                site,
                expected: u64::from(**truth),
                got: sum.answer(),
                unit,
                ..Miscompare::default()
            });
        }
        let round = memory.blame_memory_first(round, slice.range(), seed)?;

        let sms: BTreeSet<_> = sums.iter().map(|sum| sum.sm).collect();
        let repeated =
            sums[..truth.len()].iter().zip(&sums[truth.len()..]).filter(|(a, b)| a.answer() == b.answer());
        // The planted tile may differ: an error planted on a wrong output need not come out again.
        let steady = inputs_intact && wrong.len() == sums.len() && repeated.count() + 1 >= truth.len();
        let in_compute = round.samples.iter().all(|sample| sample.site() == miscompare::Site::Compute);
        if steady && in_compute && truth.len() > 1 && sms.len() >= SMS_FOR_EVERYWHERE.min(self.sm_count) {
            return Err(wrong_everywhere(
                "the matrix product is wrong in the same way on every SM that ran it",
            ));
        }
        Ok(round)
    }

    /// Returns the sums of every repeat, with the place and size of the error planted in the last.
    fn compute(
        &mut self,
        card: &mut Card<'_>,
        product: &Product,
        layout: &Layout,
        round: &mut Round,
    ) -> Result<(Vec<TileSum>, usize, TileSum), Ending> {
        let ([make_inputs, multiply, check], shape) = (self.kernels, self.shape);
        let (grid, tiles) = ([shape.column_tiles, shape.row_tiles], shape.tiles());
        card.write(layout.sums, &vec![TileSum::default(); self.repeats * tiles])?;
        for (address, elements, seed) in layout.inputs(product) {
            let blocks = (elements / 4).div_ceil(THREADS as usize);
            card.launch(make_inputs, [blocks, 1], THREADS, &[address, elements as u64 / 4, seed])?;
        }
        card.finish()?;

        let sums_of = |repeat: usize| layout.sums + (repeat * tiles * size_of::<TileSum>()) as u64;
        let check = |card: &mut Card<'_>, repeat| {
            card.launch(
                check,
                grid,
                THREADS,
                &[layout.c, product.row_seed, product.column_seed, sums_of(repeat)],
            )
        };
        let (began, last) = (Instant::now(), self.repeats - 1);
        card.start_timer()?;
        for repeat in 0..=last {
            card.launch(
                multiply,
                grid,
                THREADS,
                &[layout.a, layout.b, layout.c, shape.depth as u64, sums_of(repeat)],
            )?;
            if repeat < last {
                check(card, repeat)?;
            }
        }
        round.tally.busy_ns = card.stop_timer()?.as_nanos() as u64;
        self.last_product_time = began.elapsed() / self.repeats as u32;

        let (mut random, columns) = (fastrand::Rng::with_seed(product.row_seed), shape.column_tiles * TILE);
        let (row, column) = (random.usize(..shape.row_tiles * TILE), 2 * random.usize(..columns / 2));
        let address = layout.c + 4 * (row * columns + column) as u64;
        let mut outputs: Vec<f32> = card.read(address, 2)?;
        let planted = product.plant(&mut outputs, row, column);
        card.write(address, &outputs)?;
        check(card, last)?;
        let planted_at = last * tiles + row / TILE * shape.column_tiles + column / TILE;
        Ok((card.read(layout.sums, self.repeats * tiles)?, planted_at, planted))
    }
}

fn inputs_intact(card: &mut Card<'_>, product: &Product, layout: &Layout) -> Result<bool, Ending> {
    for (address, elements, seed) in layout.inputs(product) {
        if card.read::<u32>(address, elements)? != bytemuck::cast_slice(&product::matrix(seed, elements)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Doubles the shortest side that still fits. Depth counts fourfold, so that tiles reach many SMs early.
fn larger(shape: Shape, room: u64) -> Option<Shape> {
    let Shape { row_tiles, column_tiles, depth } = shape;
    let options = [
        (column_tiles * TILE, Shape { column_tiles: 2 * column_tiles, ..shape }),
        (row_tiles * TILE, Shape { row_tiles: 2 * row_tiles, ..shape }),
        (4 * depth, Shape { depth: 2 * depth, ..shape }),
    ];
    let fits = |shape: &Shape| {
        shape.row_tiles.max(shape.column_tiles) <= MAX_TILES_A_SIDE
            && shape.depth <= MAX_DEPTH
            && Layout::new(*shape, 0).end <= room
    };
    options.into_iter().filter(|(_, shape)| fits(shape)).min_by_key(|(side, _)| *side).map(|(_, shape)| shape)
}
