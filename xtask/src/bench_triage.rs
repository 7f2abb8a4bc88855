//! Times `fleetctl triage` beside ripgrep, with the same patterns on the same log.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fleet_logs::Signatures;
use wait4::Wait4;

/// How many pairs of runs are timed. The pair with the median ratio counts.
const PAIRS: usize = 3;
const LARGE_LOG_BYTES: usize = 1 << 30;
const SMALL_LOG_BYTES: usize = 64 << 20;
const MOST_TIMES_RIPGREP: f64 = 2.0;
const MOST_MIB: f64 = 100.0;
/// The large log may take this many times the memory of the small one.
const MOST_MEMORY_GROWTH: f64 = 1.2;
/// Triage's exit status for these logs, which end with a card that is out of memory.
const CAPACITY_STATUS: i32 = 12;
/// These make ripgrep search as triage does.
const RIPGREP_FLAGS: [&str; 7] = [
    "--no-config",
    "--ignore-case",
    "--no-unicode",
    "--crlf",
    "--line-number",
    "--count",
    "--dfa-size-limit=100M",
];

/// What one process took.
#[derive(Clone, Copy)]
struct Cost {
    seconds: f64,
    peak_mib: f64,
}

/// One run of each program on the large log.
#[derive(Clone, Copy)]
struct Pair {
    triage: Cost,
    ripgrep: Cost,
}

impl Pair {
    fn ratio(&self) -> f64 {
        self.triage.seconds / self.ripgrep.seconds
    }
}

/// Prints the times and the memory, and fails if either misses its bound.
pub fn run() -> Result<()> {
    crate::build_release()?;
    let folder = crate::target_dir().join("bench");
    let large_log = folder.join("large.log");
    let small_log = folder.join("small.log");
    let patterns = folder.join("patterns");
    fs::create_dir_all(&folder)?;
    write_log(&large_log, LARGE_LOG_BYTES)?;
    write_log(&small_log, SMALL_LOG_BYTES)?;
    let signatures = Signatures::new(Vec::new())?;
    fs::write(&patterns, signatures.search_patterns().join("\n"))?;

    let mut pairs = Vec::new();
    for _ in 0..PAIRS {
        pairs.push(Pair {
            triage: triage(&large_log)?,
            ripgrep: ripgrep(&patterns, &large_log)?,
        });
    }
    pairs.sort_by(|left, right| left.ratio().total_cmp(&right.ratio()));
    let median = pairs[PAIRS / 2];
    let large_mib = median.triage.peak_mib;
    let small_mib = triage(&small_log)?.peak_mib;
    fs::remove_dir_all(folder)?;

    println!(
        "1 GiB, the median of {PAIRS} pairs: triage {:.2} s, ripgrep {:.2} s, ratio {:.2}",
        median.triage.seconds,
        median.ripgrep.seconds,
        median.ratio()
    );
    println!("Peak memory: {large_mib:.0} MiB on 1 GiB, {small_mib:.0} MiB on 64 MiB");
    ensure!(
        median.ratio() <= MOST_TIMES_RIPGREP,
        "triage takes more than {MOST_TIMES_RIPGREP} times ripgrep's time"
    );
    ensure!(
        large_mib < MOST_MIB && large_mib < MOST_MEMORY_GROWTH * small_mib,
        "its memory passes {MOST_MIB} MiB, or grows with the input"
    );
    Ok(())
}

fn triage(log: &Path) -> Result<Cost> {
    let mut command = Command::new(crate::target_dir().join("release/fleetctl"));
    measure(command.arg("triage").arg(log), CAPACITY_STATUS)
}

fn ripgrep(patterns: &Path, log: &Path) -> Result<Cost> {
    let mut command = Command::new("rg");
    command.args(RIPGREP_FLAGS).arg("--file").arg(patterns);
    measure(command.arg(log), 0)
}

/// Runs a command, which must end with that status.
fn measure(command: &mut Command, status: i32) -> Result<Cost> {
    let began = Instant::now();
    let used = command
        .stdout(Stdio::null())
        .spawn()
        .with_context(|| format!("cannot start {:?}", command.get_program()))?
        .wait4()?;
    ensure!(
        used.status.code() == Some(status),
        "{command:?} ended with {}",
        used.status
    );
    Ok(Cost {
        seconds: began.elapsed().as_secs_f64(),
        peak_mib: used.rusage.maxrss as f64 / f64::from(1 << 20),
    })
}

/// Writes the log of a training job that ends when a card runs out of memory.
fn write_log(path: &Path, bytes: usize) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let mut random = fastrand::Rng::with_seed(1);
    let mut written = 0;
    let mut step = 0;
    while written < bytes {
        let line = training_line(step, &mut random);
        out.write_all(line.as_bytes())?;
        written += line.len();
        step += 1;
    }
    out.write_all(
        b"\n[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n",
    )?;
    Ok(out.flush()?)
}

/// A line from one of 64 ranks, or from its libraries. The search stops on about one in 200.
fn training_line(step: u32, random: &mut fastrand::Rng) -> String {
    let rank = random.u32(..64);
    let loss = 2.0 + random.f32();
    let ms = random.u32(380..420);
    let time = time_of(step);
    match random.u32(..1000) {
        0..3 => format!(
            "[rank{rank}]: /opt/env/lib/loader.py:88: UserWarning: failed to decode sample \
             {step}, skipping it\n"
        ),
        3..5 => format!("{time} eval top-1 error {:.2}%, errors: 0\n", 10.0 * loss),
        5..100 => format!(
            "gpu{:02}:{}:{} [{}] NCCL INFO AllReduce: opCount {step:x} count 13112320 datatype 7 \
             op 0 root 0\n",
            rank / 8,
            4000 + rank,
            5000 + rank,
            rank % 8
        ),
        100..200 => format!(
            "\r{:3}%|\x1b[32m#####     \x1b[0m| {step}/9999999 [12:01<48:10, 2.41it/s]",
            step % 100
        ),
        200..300 => format!(
            "{{\"time\": \"{time}\", \"level\": \"info\", \"rank\": {rank}, \
             \"event\": \"shard {step} is in memory\", \"ms\": {ms}}}\n"
        ),
        _ => format!(
            "[rank{rank}]: {time} - INFO - step {step} | loss {loss:.4} | lr 2.9e-04 | \
             grad_norm {:.2} | {ms} ms/step\n",
            loss / 3.0
        ),
    }
}

/// The job takes ten steps a second.
fn time_of(step: u32) -> String {
    let seconds = step / 10;
    let minutes = seconds / 60;
    let hours = minutes / 60;
    let day = 1 + hours / 24 % 28;
    format!(
        "2026-01-{day:02} {:02}:{:02}:{:02}",
        hours % 24,
        minutes % 60,
        seconds % 60
    )
}
