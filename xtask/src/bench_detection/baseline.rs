//! A tester that works as gpu-burn does: it fills 90% of the free memory with copies of one product, and compares each
//! with the first. It compares bit for bit, which is stricter than gpu-burn's tolerance.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fleet_proto::Ending;
use stress_kernels::gpu::{Card, visible_uuids};
use wait_timeout::ChildExt;

const PRODUCT: &str = include_str!("../../../stress-kernels/ptx/matmul.ptx");
const COMPARE: &str = include_str!("compare.ptx");
const SIDE: u64 = 128;
const DEPTH: u64 = 16;
const THREADS: u32 = 256;
/// A process that has not ended by then counts as a card that was caught.
const PATIENCE: Duration = Duration::from_secs(40);

/// The number of outputs that differed.
fn burn(uuid: &str, budget: Duration) -> Result<u32, Ending> {
    let mut card = Card::open(uuid, || {})?;
    let [inputs, multiply] = card.load(PRODUCT, [c"matmul_inputs", c"matmul_product"])?;
    let [compare] = card.load(COMPARE, [c"compare"])?;
    let quads = DEPTH * SIDE / 4;
    let product_bytes = 4 * SIDE * SIDE;
    let [a, b, scratch] = [
        card.must_allocate(16 * quads)?,
        card.must_allocate(16 * quads)?,
        card.must_allocate(32)?,
    ];
    let copies = card.free_and_total_bytes()?.0 * 9 / 10 / product_bytes;
    let products = card.must_allocate(copies * product_bytes)?;
    let count = scratch + 16;
    card.write(count, &[0_u32])?;
    for (seed, matrix) in [(1, a), (1 << 20, b)] {
        card.launch(
            inputs,
            [quads as usize / THREADS as usize, 1],
            THREADS,
            &[matrix, quads, seed],
        )?;
    }
    let began = Instant::now();
    loop {
        for product in (0..copies).map(|copy| products + copy * product_bytes) {
            card.launch(multiply, [1, 1], THREADS, &[a, b, product, DEPTH, scratch])?;
            let blocks = (SIDE * SIDE) as usize / THREADS as usize;
            card.launch(compare, [blocks, 1], THREADS, &[products, product, count])?;
        }
        let differed = card.read::<u32>(count, 1)?[0];
        if differed > 0 || began.elapsed() >= budget {
            return Ok(differed);
        }
    }
}

/// Fails if the card does. With no card given, it runs a process for each card that CUDA shows.
pub fn run(uuid: Option<&str>) -> Result<()> {
    let failed = |ending: Ending| anyhow!(ending.detail);
    if let Some(uuid) = uuid {
        let differed = burn(uuid, Duration::from_secs(super::BUDGET_SECONDS)).map_err(failed)?;
        ensure!(differed == 0, "{differed} outputs differ");
        return Ok(());
    }
    let program = std::env::current_exe()?;
    let began = Instant::now();
    let mut passed = true;
    let start = |uuid: &String| Command::new(&program).args(["baseline", uuid]).spawn();
    for mut child in visible_uuids()
        .map_err(failed)?
        .iter()
        .map(start)
        .collect::<Result<Vec<_>, _>>()?
    {
        passed &= child
            .wait_timeout(PATIENCE.saturating_sub(began.elapsed()))?
            .is_some_and(|it| it.success());
        child.kill().and_then(|()| child.wait())?;
    }
    ensure!(passed, "a card failed");
    Ok(())
}
