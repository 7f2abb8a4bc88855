//! The exactly checked matrix product, by our own fp32 kernel or by cuBLAS. `product.rs` has the arithmetic.

use std::collections::BTreeSet;
use std::time::Duration;

use fleet_proto::{Ending, Miscompare, miscompare};

use super::LONGEST_LAUNCH;
use super::card::{Card, Kernel};
use super::cublas::{Cublas, Plan};
use super::memory::CardMemory;
use super::vote::is_unnamed;
use crate::product::{self, Format, Product, Shape, TILE, TileSum};
use crate::round::{Round, beside, clocked, unproven, wrong_everywhere};

const PTX: &str = include_str!("../../ptx/matmul.ptx");
const THREADS: u32 = 256;
const SMALLEST: Shape = Shape {
    row_tiles: 1,
    column_tiles: 1,
    depth: 16,
};
const MAX_TILES_A_SIDE: usize = 32;
/// The first product of a shape may have to load its kernel, and the host may stall in any.
const TRIES_AT_A_SHAPE: u32 = 2;
const MAX_REPEATS: usize = 512;
/// A round repeats its product for at least this long, so that the card seldom waits for the host.
const ROUND_TIME: Duration = Duration::from_millis(400);
/// SMs share parts in pairs, so one wrong answer has to come from more than two to clear the hardware.
const SMS_FOR_EVERYWHERE: usize = 4;

enum Multiplier {
    Own(Kernel),
    /// With its plan for the present shape.
    Cublas(Cublas, Plan),
}

pub struct Matmul {
    format: Format,
    multiplier: Multiplier,
    make_inputs: Kernel,
    check: Kernel,
    sm_count: usize,
    shape: Shape,
    repeats: usize,
    /// A product of this shape has been wholly right, so the multiplier's arithmetic is exact.
    is_proven: bool,
    /// By the wall clock, in the last round.
    product_time: Duration,
    host_time: Duration,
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
    fn new(format: Format, shape: Shape, a: u64) -> Self {
        let input_bytes = |tiles: usize| (format.bytes() * shape.depth * tiles * TILE) as u64;
        let b = a + input_bytes(shape.row_tiles);
        let c = b + input_bytes(shape.column_tiles);
        let sums = c + (size_of::<f32>() * shape.tiles() * TILE * TILE) as u64;
        Self {
            a,
            b,
            c,
            sums,
            end: sums + (MAX_REPEATS * shape.tiles() * size_of::<TileSum>()) as u64,
        }
    }

    /// The address, number of 32-bit words and seed of each input.
    fn inputs(&self, product: &Product) -> [(u64, usize, u64); 2] {
        let words = |start: u64, end: u64| (end - start) as usize / 4;
        [
            (self.a, words(self.a, self.b), product.a_seed),
            (self.b, words(self.b, self.c), product.b_seed),
        ]
    }
}

/// What the card made of all the repeats of a round.
struct Computed {
    sums: Vec<TileSum>,
    /// The tile of the last repeat that has the planted error, and the size of that.
    planted_at: usize,
    planted: TileSum,
    busy: Duration,
}

impl Matmul {
    pub fn in_fp32(card: &Card<'_>) -> Result<Self, Ending> {
        let [make_inputs, multiply, check] =
            card.load(PTX, [c"matmul_inputs", c"matmul_product", c"matmul_check"])?;
        Self::new(
            card,
            Format::Fp32,
            Multiplier::Own(multiply),
            [make_inputs, check],
        )
    }

    /// In bf16 or fp8. Here and in every round, an error of kind `ToolFailed` is the library's.
    pub fn by_cublas(card: &Card<'_>, cublas: Cublas, format: Format) -> Result<Self, Ending> {
        let make_inputs = if format == Format::Fp8 {
            c"matmul_inputs_fp8"
        } else {
            c"matmul_inputs_bf16"
        };
        let multiplier = Multiplier::Cublas(cublas, cublas.plan(format, SMALLEST)?);
        Self::new(
            card,
            format,
            multiplier,
            card.load(PTX, [make_inputs, c"matmul_check"])?,
        )
    }

    fn new(
        card: &Card<'_>,
        format: Format,
        multiplier: Multiplier,
        kernels: [Kernel; 2],
    ) -> Result<Self, Ending> {
        let [make_inputs, check] = kernels;
        Ok(Self {
            format,
            multiplier,
            make_inputs,
            check,
            sm_count: card.sm_count()? as usize,
            shape: SMALLEST,
            repeats: 2,
            is_proven: false,
            product_time: Duration::ZERO,
            host_time: Duration::ZERO,
        })
    }

    /// Doubles the product, checking each one, until a launch is long enough or nothing larger fits.
    pub fn calibrate(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let mut found = Round::default();
        let mut tries = 0;
        while tries < TRIES_AT_A_SHAPE {
            found.follow_with(self.checked_product(memory, seed))?;
            tries = if self.grow(memory)? { 0 } else { tries + 1 };
        }
        self.fill_the_round();
        Ok(found)
    }

    pub fn round(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let round = self.checked_product(memory, seed)?;
        // A host that stalled during calibration must not leave the product small, and the card slow, for good.
        // cuBLAS keeps its shape: another may need another kernel, and a full card has no room to load one.
        if matches!(self.multiplier, Multiplier::Own(_)) {
            self.grow(memory)?;
        }
        self.fill_the_round();
        Ok(round)
    }

    /// Whether it took a larger shape.
    fn grow(&mut self, memory: &CardMemory<'_>) -> Result<bool, Ending> {
        let next = larger(self.format, self.shape, memory.arena.largest_chunk_bytes());
        let Some(shape) = next.filter(|_| 2 * self.product_time <= LONGEST_LAUNCH) else {
            return Ok(false);
        };
        if let Multiplier::Cublas(cublas, plan) = &mut self.multiplier {
            *plan = cublas.plan(self.format, shape)?;
        }
        self.shape = shape;
        self.is_proven = false;
        self.product_time *= 2;
        Ok(true)
    }

    fn fill_the_round(&mut self) {
        let round_time = ROUND_TIME.max(self.host_time.mul_f32(1.5));
        self.repeats =
            (round_time.div_duration_f32(self.product_time) as usize).clamp(2, MAX_REPEATS);
    }

    /// One set of inputs, multiplied again and again while the host works out the truth.
    pub fn checked_product(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        let product = Product::new(self.format, self.shape, seed);
        let slice = memory
            .arena
            .borrow(Layout::new(self.format, self.shape, 0).end, seed)?;
        let layout = Layout::new(self.format, self.shape, slice.address);
        let card = &mut memory.card;
        let ((truth, host_time), computed) = beside(
            || clocked(|| product.truth()),
            || self.compute(card, &product, &layout),
        )?;
        self.host_time = host_time;
        let Computed {
            mut sums,
            planted_at,
            planted,
            busy,
        } = computed?;

        let mut round = Round::default();
        let unplanted =
            product::without_planted(sums[planted_at], planted, truth[planted_at % truth.len()]);
        round.planted(unplanted.is_some());
        sums[planted_at] = unplanted.unwrap_or(sums[planted_at]);
        round.tally.checked = sums.iter().map(|sum| u64::from(sum.elements)).sum();
        round.tally.flops = self.shape.flops() * self.repeats as u64;
        round.tally.launches = self.repeats as u64;
        round.tally.busy_ns = busy.as_nanos() as u64;
        let answers = || {
            sums.iter()
                .zip(truth.iter().cycle().map(|&truth| u64::from(truth)))
        };
        let wrong: Vec<_> = answers()
            .filter(|(sum, truth)| sum.answer() != *truth)
            .collect();
        if wrong.is_empty() {
            self.is_proven = true;
            return Ok(round);
        }

        // Only our own kernel says which SM made a tile. With a wrong input, that SM did nothing wrong.
        let is_own = matches!(self.multiplier, Multiplier::Own(_));
        let names_sms = is_own && inputs_intact(card, &product, &layout)?;
        for &(sum, expected) in &wrong {
            round.wrong(Miscompare {
                site: miscompare::Site::Compute.into(),
                expected,
                got: sum.answer(),
                unit: Some(sum.sm).filter(|&sm| names_sms && sm != u32::MAX),
                ..Miscompare::default()
            });
        }
        let round = memory.blame_memory_first(round, slice.range(), seed)?;
        if !round.samples.iter().all(is_unnamed) {
            return Ok(round);
        }
        if names_sms && wrong.len() == sums.len() && self.is_alike_on_every_sm(&sums) {
            return Err(wrong_everywhere(
                "the matrix product is wrong in the same way on every SM that ran it",
            ));
        }
        // A tile that is right in one repeat and wrong in another clears the library too.
        if !is_own && !self.is_proven && has_tile_that_is_never_right(&sums, &truth) {
            return Err(unproven(
                "cuBLAS gave another product than the true one, every time",
            ));
        }
        Ok(round)
    }

    fn is_alike_on_every_sm(&self, sums: &[TileSum]) -> bool {
        let tiles = self.shape.tiles();
        let sms: BTreeSet<_> = sums.iter().map(|sum| sum.sm).collect();
        let repeated = sums[..tiles]
            .iter()
            .zip(&sums[tiles..])
            .filter(|(a, b)| a.answer() == b.answer());
        // The planted tile may differ: an error planted on a wrong output need not come out again.
        tiles > 1
            && repeated.count() + 1 >= tiles
            && sms.len() >= SMS_FOR_EVERYWHERE.min(self.sm_count)
    }

    fn compute(
        &mut self,
        card: &mut Card<'_>,
        product: &Product,
        layout: &Layout,
    ) -> Result<Computed, Ending> {
        let tiles = self.shape.tiles();
        card.write(layout.sums, &vec![TileSum::default(); self.repeats * tiles])?;
        for (address, words, seed) in layout.inputs(product) {
            // A thread makes four words of fp32, and one of the other formats.
            let threads = if self.format == Format::Fp32 {
                words / 4
            } else {
                words
            };
            let parameters = [
                address,
                threads as u64,
                seed,
                self.shape.depth.ilog2().into(),
            ];
            card.launch(
                self.make_inputs,
                [threads.div_ceil(THREADS as usize), 1],
                THREADS,
                &parameters,
            )?;
        }
        card.finish()?;

        let last = self.repeats - 1;
        let (busy, wall_time) = clocked(|| {
            for repeat in 0..=last {
                self.queue_repeat(card, product, layout, repeat)?;
            }
            card.take_time()
        });
        let busy = busy?;
        self.product_time = wall_time / self.repeats as u32;

        let mut random = fastrand::Rng::with_seed(product.row_seed);
        let columns = self.shape.column_tiles * TILE;
        let row = random.usize(..self.shape.row_tiles * TILE);
        let column = 2 * random.usize(..columns / 2);
        let address = layout.c + 4 * (row * columns + column) as u64;
        let mut outputs: Vec<f32> = card.read(address, 2)?;
        let planted = product.plant(&mut outputs, row, column);
        card.write(address, &outputs)?;
        self.queue_check(card, product, layout, last)?;

        let planted_at = last * tiles + row / TILE * self.shape.column_tiles + column / TILE;
        Ok(Computed {
            sums: card.read(layout.sums, self.repeats * tiles)?,
            planted_at,
            planted,
            busy,
        })
    }

    /// The last repeat is checked later, once it has its planted error.
    fn queue_repeat(
        &self,
        card: &mut Card<'_>,
        product: &Product,
        layout: &Layout,
        repeat: usize,
    ) -> Result<(), Ending> {
        let check = |card: &mut Card<'_>| {
            if repeat + 1 < self.repeats {
                self.queue_check(card, product, layout, repeat)
            } else {
                Ok(())
            }
        };
        match &self.multiplier {
            // This speed is compared between cards, so it leaves out the check, whose share varies with the shape.
            Multiplier::Own(kernel) => {
                let parameters = [
                    layout.a,
                    layout.b,
                    layout.c,
                    self.shape.depth as u64,
                    self.sums_of(layout, repeat),
                ];
                card.timed(|card| card.launch(*kernel, self.grid(), THREADS, &parameters))?;
                check(card)
            }
            // This one is held against the library's own, so it takes the check in.
            Multiplier::Cublas(_, plan) => card.timed(|card| {
                plan.multiply(card, layout.a, layout.b, layout.c)?;
                check(card)
            }),
        }
    }

    fn queue_check(
        &self,
        card: &mut Card<'_>,
        product: &Product,
        layout: &Layout,
        repeat: usize,
    ) -> Result<(), Ending> {
        let parameters = [
            layout.c,
            product.row_seed,
            product.column_seed,
            self.sums_of(layout, repeat),
        ];
        card.launch(self.check, self.grid(), THREADS, &parameters)
    }

    fn grid(&self) -> [usize; 2] {
        [self.shape.column_tiles, self.shape.row_tiles]
    }

    fn sums_of(&self, layout: &Layout, repeat: usize) -> u64 {
        layout.sums + (repeat * self.shape.tiles() * size_of::<TileSum>()) as u64
    }
}

fn has_tile_that_is_never_right(sums: &[TileSum], truth: &[u32]) -> bool {
    truth.iter().enumerate().any(|(tile, &right)| {
        sums[tile..]
            .iter()
            .step_by(truth.len())
            .all(|sum| sum.answer() != u64::from(right))
    })
}

fn inputs_intact(card: &mut Card<'_>, product: &Product, layout: &Layout) -> Result<bool, Ending> {
    for (address, elements, seed) in layout.inputs(product) {
        if card.read::<u32>(address, elements)?
            != bytemuck::cast_slice(&product::matrix(seed, elements))
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Doubles the shortest side that still fits. Depth counts fourfold, so that tiles reach many SMs early.
fn larger(format: Format, shape: Shape, room: u64) -> Option<Shape> {
    let Shape {
        row_tiles,
        column_tiles,
        depth,
    } = shape;
    let options = [
        (
            column_tiles * TILE,
            Shape {
                column_tiles: 2 * column_tiles,
                ..shape
            },
        ),
        (
            row_tiles * TILE,
            Shape {
                row_tiles: 2 * row_tiles,
                ..shape
            },
        ),
        (
            4 * depth,
            Shape {
                depth: 2 * depth,
                ..shape
            },
        ),
    ];
    let fits = |shape: &Shape| {
        shape.row_tiles.max(shape.column_tiles) <= MAX_TILES_A_SIDE
            && shape.depth <= format.max_depth()
            && Layout::new(format, *shape, 0).end <= room
    };
    options
        .into_iter()
        .filter(|(_, shape)| fits(shape))
        .min_by_key(|(side, _)| *side)
        .map(|(_, shape)| shape)
}
