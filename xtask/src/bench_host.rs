//! The host's march beside stressapptest, and beside the same reads and writes with no check.
#![allow(unsafe_code, reason = "the vector boundary")]

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::Report;

const RUNS: usize = 5;
const SECONDS: u64 = 6;
const LEAST_TIMES_STRESSAPPTEST: f64 = 1.5;
const LEAST_SHARE_OF_UNCHECKED: f64 = 0.8;
const MIB: f64 = (1 << 20) as f64;

/// MiB/s read back and checked, with the bytes and the threads that it took.
fn march() -> Result<(f64, u64, u32)> {
    let store = tempfile::tempdir()?;
    let output = Command::new(crate::target_dir().join("release/fleetctl"))
        .args(["burn-in", "--nodes=all", "--devices=host", "--tests=march", "--format=json"])
        .arg(format!("--duration={SECONDS}s"))
        .env("FLEETCTL_DATA_DIR", store.path())
        .env_remove("FLEETCTL_COORDINATOR")
        .output()?;
    ensure!(output.status.success(), "the burn-in ended with {}", output.status);
    let report: Report = serde_json::from_slice(&output.stdout)?;
    let host = report.devices.first().context("the report has no host")?;
    let (test, coverage) = host.tests.first().zip(host.coverage.as_ref()).context("nothing was tested")?;
    let threads = coverage.units.min(std::thread::available_parallelism()?.get() as u32);
    Ok((8.0 * test.checked as f64 / MIB / test.seconds, coverage.tested_bytes, threads))
}

fn stressapptest(bytes: u64, threads: u32) -> Result<f64> {
    let arguments = format!("-M {} -m {threads} -s {SECONDS}", bytes >> 20);
    let output = crate::output_of(Command::new("stressapptest").args(arguments.split(' ')))?;
    let rate = output.lines().find(|line| line.contains("Memory Copy:")).and_then(|it| it.rsplit(' ').next());
    let rate: f64 = rate.context("stressapptest gave no rate")?.trim_end_matches("MB/s").parse()?;
    // It counts each byte twice, as read and as written.
    Ok(rate / 2.0)
}

/// The march's six passes: one writes, four read and write, and one reads.
#[inline(always)]
fn passes(words: &mut [u64]) {
    use std::hint::black_box;
    let flip = |line: &mut [u64; 8]| line.iter_mut().for_each(|word| *word = !*word);
    black_box(&mut *words).iter_mut().zip(0..).for_each(|(word, number)| *word = number);
    (0..2).for_each(|_| black_box(&mut *words).as_chunks_mut().0.iter_mut().for_each(flip));
    (0..2).for_each(|_| black_box(&mut *words).as_chunks_mut().0.iter_mut().rev().for_each(flip));
    black_box(black_box(&*words).iter().rev().fold(0, |all, word| all ^ word));
}

fn fastest_passes(words: &mut [u64]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(words: &mut [u64]) {
            passes(words);
        }
        // SAFETY: the processor has just reported AVX2.
        return unsafe { with_avx2(words) };
    }
    passes(words);
}

/// MiB/s read, on huge pages as the march is.
fn unchecked(bytes: u64, threads: u32) -> Result<f64> {
    let one = || -> Result<f64> {
        let mut map = memmap2::MmapMut::map_anon((bytes / u64::from(threads)) as usize / 4096 * 4096)?;
        map.advise(memmap2::Advice::HugePage).ok();
        map.fill(1);
        let (began, mut read) = (Instant::now(), 0);
        while began.elapsed() < Duration::from_secs(SECONDS) {
            fastest_passes(bytemuck::cast_slice_mut(&mut map));
            read += 5 * map.len();
        }
        Ok(read as f64 / MIB / began.elapsed().as_secs_f64())
    };
    std::thread::scope(|scope| {
        let all: Vec<_> = (0..threads).map(|_| scope.spawn(one)).collect();
        all.into_iter().map(|thread| thread.join().ok().context("a thread failed")?).sum()
    })
}

pub fn run() -> Result<()> {
    if cfg!(debug_assertions) {
        return crate::again_in_release();
    }
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let (own, bytes, threads) = march()?;
        let (peer, ceiling) = (stressapptest(bytes, threads)?, unchecked(bytes, threads)?);
        println!(
            "{} MiB, {threads} threads: march {own:.0}, stressapptest {peer:.0}, unchecked {ceiling:.0} MiB/s",
            bytes >> 20
        );
        runs.push([own, peer, ceiling, own / peer, own / ceiling]);
    }
    let [own, peer, ceiling, times, share] = std::array::from_fn(|column| {
        runs.sort_by(|left, right| left[column].total_cmp(&right[column]));
        runs[RUNS / 2][column]
    });
    println!(
        "Medians: march {own:.0} MiB/s, {times:.2} times stressapptest's {peer:.0}, {:.0}% of the unchecked {ceiling:.0}",
        100.0 * share
    );
    ensure!(
        times >= LEAST_TIMES_STRESSAPPTEST,
        "that is less than {LEAST_TIMES_STRESSAPPTEST} times stressapptest"
    );
    ensure!(share >= LEAST_SHARE_OF_UNCHECKED, "the check costs too much");
    Ok(())
}
