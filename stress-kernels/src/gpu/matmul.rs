//! Runs the exactly checked matrix product on a card, by our own fp32 kernel or by cuBLAS.
//!
//! `product.rs` has the arithmetic, and `cuda/matmul.cu` the kernels.

use std::collections::BTreeSet;
use std::time::Duration;

use fleet_proto::{Ending, Miscompare, miscompare};

use super::LONGEST_LAUNCH;
use super::card::{Card, Grid, Kernel};
use super::cublas::{Cublas, Plan};
use super::memory::CardMemory;
use super::vote::is_unnamed;
use crate::product::{self, Format, Product, Shape, TILE, TileSum};
use crate::round::{Round, beside, clocked, tool_failure, wrong_everywhere};

const PTX: &str = include_str!("../../ptx/matmul.ptx");
const THREADS: u32 = 256;
const SMALLEST: Shape = Shape::one_tile(16);
const MAX_TILES_A_SIDE: usize = 32;
/// The first product of a shape may have to load its kernel, and the host may stall in any.
const TRIES_AT_A_SHAPE: u32 = 2;
const MIN_REPEATS: usize = 2;
const MAX_REPEATS: usize = 512;
/// A round repeats its product for at least this long, so that the card seldom waits for the host.
const ROUND_TIME: Duration = Duration::from_millis(400);
/// A round is made this much longer than the host's work on its answer, so the card never waits.
const HOST_TIME_MARGIN: f32 = 1.5;
/// What a tile has in place of its SM, if its block was moved to another on the way.
const NO_SM: u32 = u32::MAX;
/// SMs share parts in pairs, so one wrong answer has to come from more than two to clear the
/// hardware.
const SMS_FOR_EVERYWHERE: usize = 4;

/// What does the multiplication.
enum Multiplier {
    Own(Kernel),
    /// The library, with its plan for the present shape.
    Cublas(Cublas, Plan),
}

/// A product on a card, with the size that it has grown to.
pub(super) struct Matmul {
    format: Format,
    multiplier: Multiplier,
    make_inputs: Kernel,
    check: Kernel,
    sm_count: usize,
    shape: Shape,
    /// How often a round does the product.
    repeats: usize,
    /// Whether a product of this shape has been wholly right, which shows that the multiplier is
    /// exact.
    is_proven: bool,
    /// What one product took in the last round, by the wall clock.
    product_time: Duration,
    /// What the host took to work out the last answer.
    host_time: Duration,
}

/// The addresses of the inputs, the output and the checksums, within borrowed memory.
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

    fn inputs(&self, product: &Product) -> [Input; 2] {
        let input = |start: u64, end: u64, seed: u64| Input {
            address: start,
            words: (end - start) as usize / size_of::<u32>(),
            seed,
        };
        [
            input(self.a, self.b, product.a_seed),
            input(self.b, self.c, product.b_seed),
        ]
    }

    /// The memory that a product of this format and shape takes.
    fn bytes(format: Format, shape: Shape) -> u64 {
        Self::new(format, shape, 0).end
    }
}

/// One of the two matrices that are multiplied.
struct Input {
    address: u64,
    /// Its size in 32-bit words.
    words: usize,
    seed: u64,
}

/// The error that was planted in a round.
struct Planted {
    /// The index of its tile among the checksums of all repeats.
    index: usize,
    /// What it adds to that tile's answer.
    size: TileSum,
}

/// What the card made of all the repeats of a round.
struct Computed {
    /// The checksum of each tile, repeat by repeat.
    sums: Vec<TileSum>,
    planted: Planted,
    busy: Duration,
}

impl Matmul {
    /// Loads the product by our own kernel.
    pub fn in_fp32(card: &Card<'_>) -> Result<Self, Ending> {
        let [make_inputs, multiply, check] =
            card.load(PTX, [c"matmul_inputs", c"matmul_product", c"matmul_check"])?;
        Self::new(
            card,
            Format::Fp32,
            Multiplier::Own(multiply),
            make_inputs,
            check,
        )
    }

    /// Loads the product by cuBLAS, in bf16 or fp8.
    ///
    /// Here and in every round, an error of kind `ToolFailed` is the library's.
    pub fn by_cublas(card: &Card<'_>, cublas: Cublas, format: Format) -> Result<Self, Ending> {
        let make_inputs = if format == Format::Fp8 {
            c"matmul_inputs_fp8"
        } else {
            c"matmul_inputs_bf16"
        };
        let multiplier = Multiplier::Cublas(cublas, cublas.plan(format, SMALLEST)?);
        let [make_inputs, check] = card.load(PTX, [make_inputs, c"matmul_check"])?;
        Self::new(card, format, multiplier, make_inputs, check)
    }

    fn new(
        card: &Card<'_>,
        format: Format,
        multiplier: Multiplier,
        make_inputs: Kernel,
        check: Kernel,
    ) -> Result<Self, Ending> {
        Ok(Self {
            format,
            multiplier,
            make_inputs,
            check,
            sm_count: card.sm_count()? as usize,
            shape: SMALLEST,
            repeats: MIN_REPEATS,
            is_proven: false,
            product_time: Duration::ZERO,
            host_time: Duration::ZERO,
        })
    }

    /// Whether our own kernel multiplies, and not cuBLAS.
    pub fn is_own(&self) -> bool {
        matches!(self.multiplier, Multiplier::Own(_))
    }

    /// Doubles the product, checking each one, until a launch is long enough or nothing larger
    /// fits.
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

    /// Runs one round, and sizes the next by the time that it took.
    pub fn round(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let round = self.checked_product(memory, seed)?;
        // A host that stalled during calibration must not leave the product small, and the card
        // slow, for good. cuBLAS keeps its shape: another may need another kernel, and a full card
        // has no room to load one.
        if self.is_own() {
            self.grow(memory)?;
        }
        self.fill_the_round();
        Ok(round)
    }

    /// Takes the next larger shape, if that fits and is quick enough. It says whether it did.
    fn grow(&mut self, memory: &CardMemory<'_>) -> Result<bool, Ending> {
        if 2 * self.product_time > LONGEST_LAUNCH {
            return Ok(false);
        }
        let room = memory.arena.largest_chunk_bytes();
        let Some(shape) = larger(self.format, self.shape, room) else {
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

    /// Chooses how often a round repeats the product.
    fn fill_the_round(&mut self) {
        let round_time = ROUND_TIME.max(self.host_time.mul_f32(HOST_TIME_MARGIN));
        self.repeats = (round_time.div_duration_f32(self.product_time) as usize)
            .clamp(MIN_REPEATS, MAX_REPEATS);
    }

    /// Multiplies one set of inputs again and again, while the host works out the right answer.
    pub fn checked_product(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        let product = Product::new(self.format, self.shape, seed);
        let span = memory
            .arena
            .borrow(Layout::bytes(self.format, self.shape), seed)?;
        let layout = Layout::new(self.format, self.shape, span.address);
        let card = &mut memory.card;
        let ((truth, host_time), computed) = beside(
            || clocked(|| product.truth()),
            || self.compute(card, &product, &layout),
        )?;
        self.host_time = host_time;
        let mut computed = computed?;
        let mut round = self.count_work(&computed);
        round.planted(computed.remove_planted(&truth));

        let sums = &computed.sums;
        let wrong = wrong_tiles(sums, &truth);
        if wrong.is_empty() {
            self.is_proven = true;
            return Ok(round);
        }
        // Only our own kernel says which SM made a tile. With a wrong input, that SM did no wrong.
        let names_sms = self.is_own() && inputs_intact(card, &product, &layout)?;
        let is_all_wrong = wrong.len() == sums.len();
        for mut sample in wrong {
            if !names_sms {
                sample.unit = None;
            }
            round.wrong(sample);
        }

        let round = memory.blame_memory_first(round, span.range(), seed)?;
        let memory_is_sound = round.samples.iter().all(is_unnamed);
        if !memory_is_sound {
            return Ok(round);
        }
        if names_sms && is_all_wrong && self.is_alike_on_every_sm(sums) {
            return Err(wrong_everywhere(
                "the matrix product is wrong in the same way on every SM that ran it",
            ));
        }
        // The library is cleared by a right product before, or by a tile that is only sometimes
        // wrong.
        if !self.is_own() && !self.is_proven && has_tile_that_is_never_right(sums, &truth) {
            return Err(tool_failure(
                "cuBLAS gave another product than the true one, every time",
            ));
        }
        Ok(round)
    }

    /// A round that has done this work, and found nothing so far.
    fn count_work(&self, computed: &Computed) -> Round {
        let mut round = Round::default();
        round.tally.checked = computed
            .sums
            .iter()
            .map(|sum| u64::from(sum.elements))
            .sum();
        round.tally.flops = self.shape.flops() * self.repeats as u64;
        round.tally.launches = self.repeats as u64;
        round.tally.busy_ns = computed.busy.as_nanos() as u64;
        round
    }

    /// Whether the first two repeats gave the same answers, on enough SMs to clear the hardware.
    fn is_alike_on_every_sm(&self, sums: &[TileSum]) -> bool {
        let tiles = self.shape.tiles();
        let sms: BTreeSet<_> = sums.iter().map(|sum| sum.sm).collect();
        let repeated = sums[..tiles]
            .iter()
            .zip(&sums[tiles..])
            .filter(|(first, second)| first.answer() == second.answer());
        // The planted tile may differ: an error planted on a wrong output need not come out again.
        tiles > 1
            && repeated.count() + 1 >= tiles
            && sms.len() >= SMS_FOR_EVERYWHERE.min(self.sm_count)
    }

    /// Does the card's part of a round: the inputs, every repeat, and the planted error.
    fn compute(
        &mut self,
        card: &mut Card<'_>,
        product: &Product,
        layout: &Layout,
    ) -> Result<Computed, Ending> {
        let sum_count = self.repeats * self.shape.tiles();
        card.write(layout.sums, &vec![TileSum::default(); sum_count])?;
        for input in layout.inputs(product) {
            self.queue_input(card, &input)?;
        }
        card.finish()?;

        let (busy, wall_time) = clocked(|| {
            for repeat in 0..self.repeats {
                self.queue_repeat(card, product, layout, repeat)?;
            }
            card.take_time()
        });
        let busy = busy?;
        self.product_time = wall_time / self.repeats as u32;

        let planted = self.plant(card, product, layout)?;
        self.queue_check(card, product, layout, self.repeats - 1)?;
        Ok(Computed {
            sums: card.read(layout.sums, sum_count)?,
            planted,
            busy,
        })
    }

    fn queue_input(&self, card: &mut Card<'_>, input: &Input) -> Result<(), Ending> {
        let words_per_thread = if self.format == Format::Fp32 { 4 } else { 1 };
        let threads = input.words / words_per_thread;
        let depth_bits = self.shape.depth.ilog2();
        let parameters = [input.address, threads as u64, input.seed, depth_bits.into()];
        let grid = Grid::line(threads.div_ceil(THREADS as usize));
        card.launch(self.make_inputs, grid, THREADS, &parameters)
    }

    /// Spoils two neighbouring outputs of the last repeat.
    fn plant(
        &self,
        card: &mut Card<'_>,
        product: &Product,
        layout: &Layout,
    ) -> Result<Planted, Ending> {
        let mut random = fastrand::Rng::with_seed(product.row_seed);
        let columns = self.shape.column_tiles * TILE;
        let row = random.usize(..self.shape.row_tiles * TILE);
        let column = 2 * random.usize(..columns / 2);
        let address = layout.c + (size_of::<f32>() * (row * columns + column)) as u64;
        let mut outputs: Vec<f32> = card.read(address, 2)?;
        let size = product.plant(&mut outputs, row, column);
        card.write(address, &outputs)?;

        let tile = row / TILE * self.shape.column_tiles + column / TILE;
        let index = (self.repeats - 1) * self.shape.tiles() + tile;
        Ok(Planted { index, size })
    }

    /// Queues one product and its check. The last is checked later, once it has its planted error.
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
            // This speed is compared between cards, so it leaves out the check, whose share varies
            // with the shape.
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
            // This speed is held against that of the library alone, so it includes the check.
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

    fn grid(&self) -> Grid {
        Grid {
            columns: self.shape.column_tiles,
            rows: self.shape.row_tiles,
        }
    }

    /// The address of one repeat's checksums.
    fn sums_of(&self, layout: &Layout, repeat: usize) -> u64 {
        layout.sums + (repeat * self.shape.tiles() * size_of::<TileSum>()) as u64
    }
}

impl Computed {
    /// Takes the planted error back out of the checksums, and says whether the check had seen it.
    fn remove_planted(&mut self, truth: &[u32]) -> bool {
        let Planted { index, size } = self.planted;
        let right = truth[index % truth.len()];
        let Some(restored) = product::without_planted(self.sums[index], size, right) else {
            return false;
        };
        self.sums[index] = restored;
        true
    }
}

/// A sample for each wrong tile of each repeat, which names the SM that made the tile.
fn wrong_tiles(sums: &[TileSum], truth: &[u32]) -> Vec<Miscompare> {
    let mut wrong = Vec::new();
    for (sum, &right) in sums.iter().zip(truth.iter().cycle()) {
        let expected = u64::from(right);
        if sum.answer() != expected {
            wrong.push(Miscompare {
                site: miscompare::Site::Compute.into(),
                expected,
                got: sum.answer(),
                unit: (sum.sm != NO_SM).then_some(sum.sm),
                ..Miscompare::default()
            });
        }
    }
    wrong
}

fn has_tile_that_is_never_right(sums: &[TileSum], truth: &[u32]) -> bool {
    truth.iter().enumerate().any(|(tile, &right)| {
        let mut repeats = sums[tile..].iter().step_by(truth.len());
        repeats.all(|sum| sum.answer() != u64::from(right))
    })
}

/// Whether the fp32 inputs on the card are still what their seeds give.
fn inputs_intact(card: &mut Card<'_>, product: &Product, layout: &Layout) -> Result<bool, Ending> {
    for input in layout.inputs(product) {
        let on_card: Vec<u32> = card.read(input.address, input.words)?;
        let expected = product::matrix(input.seed, input.words);
        if on_card != bytemuck::cast_slice(&expected) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The shape with the shortest side doubled that still fits in `room` bytes.
fn larger(format: Format, shape: Shape, room: u64) -> Option<Shape> {
    /// The depth counts as this much longer than it is, so that tiles reach many SMs early.
    const DEPTH_WEIGHT: usize = 4;
    let wider = Shape {
        column_tiles: 2 * shape.column_tiles,
        ..shape
    };
    let taller = Shape {
        row_tiles: 2 * shape.row_tiles,
        ..shape
    };
    let deeper = Shape {
        depth: 2 * shape.depth,
        ..shape
    };
    let mut options = [
        (shape.column_tiles * TILE, wider),
        (shape.row_tiles * TILE, taller),
        (shape.depth * DEPTH_WEIGHT, deeper),
    ];
    options.sort_by_key(|&(side, _)| side);

    let fits = |shape: &Shape| {
        shape.row_tiles.max(shape.column_tiles) <= MAX_TILES_A_SIDE
            && shape.depth <= format.max_depth()
            && Layout::bytes(format, *shape) <= room
    };
    options.into_iter().map(|(_, shape)| shape).find(fits)
}
