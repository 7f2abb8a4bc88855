//! A tester that works as gpu-burn does: it fills 90% of the free memory with copies of one
//! product, and compares each with the first. It compares bit for bit, which is stricter than
//! gpu-burn's tolerance.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fleet_proto::Ending;
use stress_kernels::gpu::{Card, Grid, visible_uuids};
use wait_timeout::ChildExt;

const PRODUCT: &str = include_str!("../../../stress-kernels/ptx/matmul.ptx");
const COMPARE: &str = include_str!("compare.ptx");
const SIDE: u64 = 128;
const DEPTH: u64 = 16;
const THREADS: u32 = 256;
/// A process that has not ended by then counts as a card that was caught.
const PATIENCE: Duration = Duration::from_secs(40);
/// The share of the free memory that gpu-burn fills.
const FILLED_PERCENT: u64 = 90;
/// The size of a `float4`, and of the `TileSum` in which the product's kernel notes its SM.
const VECTOR_BYTES: u64 = 16;

/// Loads one card until an output differs or the time is up, and returns how many differed.
fn burn(uuid: &str, budget: Duration) -> Result<u32, Ending> {
    let mut card = Card::open(uuid, || {})?;
    let [make_inputs, multiply] = card.load(PRODUCT, [c"matmul_inputs", c"matmul_product"])?;
    let [compare] = card.load(COMPARE, [c"compare"])?;

    let input_vectors = DEPTH * SIDE / 4;
    let product_bytes = size_of::<f32>() as u64 * SIDE * SIDE;
    let a = card.must_allocate(VECTOR_BYTES * input_vectors)?;
    let b = card.must_allocate(VECTOR_BYTES * input_vectors)?;
    let tile_sum = card.must_allocate(2 * VECTOR_BYTES)?;
    let counter = tile_sum + VECTOR_BYTES;
    let copies = card.memory_info()?.free_bytes * FILLED_PERCENT / 100 / product_bytes;
    let first_product = card.must_allocate(copies * product_bytes)?;
    card.write(counter, &[0_u32])?;

    let input_grid = Grid::line(input_vectors as usize / THREADS as usize);
    for (seed, matrix) in [(1, a), (1 << 20, b)] {
        card.launch(
            make_inputs,
            input_grid,
            THREADS,
            &[matrix, input_vectors, seed],
        )?;
    }
    let output_grid = Grid::line((SIDE * SIDE) as usize / THREADS as usize);
    let began = Instant::now();
    loop {
        for copy in 0..copies {
            let product = first_product + copy * product_bytes;
            card.launch(
                multiply,
                Grid::line(1),
                THREADS,
                &[a, b, product, DEPTH, tile_sum],
            )?;
            card.launch(
                compare,
                output_grid,
                THREADS,
                &[first_product, product, counter],
            )?;
        }
        let differed = card.read::<u32>(counter, 1)?[0];
        if differed > 0 || began.elapsed() >= budget {
            return Ok(differed);
        }
    }
}

/// Tests one card, and fails if it does. With no card given, it starts a process for each card that
/// CUDA shows.
pub fn run(uuid: Option<&str>) -> Result<()> {
    let failed = |ending: Ending| anyhow!(ending.detail);
    if let Some(uuid) = uuid {
        let differed = burn(uuid, Duration::from_secs(super::BUDGET_SECONDS)).map_err(failed)?;
        ensure!(differed == 0, "{differed} outputs differ");
        return Ok(());
    }
    let program = std::env::current_exe()?;
    let began = Instant::now();
    let mut children = Vec::new();
    for uuid in visible_uuids().map_err(failed)? {
        children.push(Command::new(&program).args(["baseline", &uuid]).spawn()?);
    }
    let mut all_passed = true;
    for mut child in children {
        let status = child.wait_timeout(PATIENCE.saturating_sub(began.elapsed()))?;
        all_passed &= status.is_some_and(|status| status.success());
        child.kill()?;
        child.wait()?;
    }
    ensure!(all_passed, "a card failed");
    Ok(())
}
