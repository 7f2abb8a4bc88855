//! Times `fleetctl triage` beside ripgrep, with the same patterns on the same log.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fleet_logs::Signatures;
use wait4::Wait4;

const RUNS: usize = 3;
const MOST_TIMES_RIPGREP: f64 = 2.0;
const MOST_MIB: f64 = 100.0;
/// Exit status 12: the log ends with a card that is out of memory.
const CAPACITY: i32 = 12;

/// Many ranks of a training job, with the noise of their libraries, and about one line in 200 that a pattern stops on.
fn write_log(path: &Path, bytes: usize) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let mut random = fastrand::Rng::with_seed(1);
    let mut written = 0;
    for step in 0.. {
        let rank = random.u32(..64);
        let loss = 2.0 + random.f32();
        let ms = random.u32(380..420);
        let time = format!(
            "2026-01-{:02} {:02}:{:02}:{:02}",
            1 + step / 864_000 % 28,
            step / 36_000 % 24,
            step / 600 % 60,
            step / 10 % 60
        );
        let line = match random.u32(..1000) {
            0..3 => format!(
                "[rank{rank}]: /opt/env/lib/loader.py:88: UserWarning: failed to decode sample {step}, skipping it\n"
            ),
            3..5 => format!("{time} eval top-1 error {:.2}%, errors: 0\n", 10.0 * loss),
            5..100 => format!(
                "gpu{:02}:{}:{} [{}] NCCL INFO AllReduce: opCount {step:x} count 13112320 datatype 7 op 0 root 0\n",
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
                "{{\"time\": \"{time}\", \"level\": \"info\", \"rank\": {rank}, \"event\": \"shard {step} is in memory\", \"ms\": {ms}}}\n"
            ),
            _ => format!(
                "[rank{rank}]: {time} - INFO - step {step} | loss {loss:.4} | lr 2.9e-04 | grad_norm {:.2} | {ms} ms/step\n",
                loss / 3.0
            ),
        };
        out.write_all(line.as_bytes())?;
        written += line.len();
        if written >= bytes {
            break;
        }
    }
    out.write_all(
        b"\n[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n",
    )?;
    Ok(out.flush()?)
}

/// Seconds, and the peak of resident MiB.
fn measure(command: &mut Command, status: i32) -> Result<(f64, f64)> {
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
    Ok((
        began.elapsed().as_secs_f64(),
        used.rusage.maxrss as f64 / f64::from(1 << 20),
    ))
}

pub fn run() -> Result<()> {
    crate::build_release()?;
    let folder = crate::target_dir().join("bench");
    let large = folder.join("large.log");
    let small = folder.join("small.log");
    let patterns = folder.join("patterns");
    fs::create_dir_all(&folder)?;
    write_log(&large, 1 << 30)?;
    write_log(&small, 1 << 26)?;
    fs::write(
        &patterns,
        Signatures::new(Vec::new())
            .map_err(anyhow::Error::msg)?
            .search_patterns()
            .join("\n"),
    )?;

    let triage = |log| {
        measure(
            Command::new(crate::target_dir().join("release/fleetctl"))
                .arg("triage")
                .arg(log),
            CAPACITY,
        )
    };
    let flags = [
        "--no-config",
        "--ignore-case",
        "--no-unicode",
        "--crlf",
        "--line-number",
        "--count",
        "--dfa-size-limit=100M",
        "--file",
    ];
    let ripgrep = || measure(Command::new("rg").args(flags).arg(&patterns).arg(&large), 0);
    let mut runs = (0..RUNS)
        .map(|_| Ok((triage(&large)?, ripgrep()?.0)))
        .collect::<Result<Vec<_>>>()?;
    runs.sort_by(|left, right| (left.0.0 / left.1).total_cmp(&(right.0.0 / right.1)));
    let ((seconds, mib), peer) = runs[RUNS / 2];
    let small_mib = triage(&small)?.1;
    fs::remove_dir_all(folder)?;

    println!(
        "1 GiB, the median of {RUNS} pairs: triage {seconds:.2} s, ripgrep {peer:.2} s, ratio {:.2}",
        seconds / peer
    );
    println!("Peak memory: {mib:.0} MiB on 1 GiB, {small_mib:.0} MiB on 64 MiB");
    ensure!(
        seconds <= MOST_TIMES_RIPGREP * peer,
        "triage takes more than {MOST_TIMES_RIPGREP} times ripgrep's time"
    );
    ensure!(
        mib < MOST_MIB && mib < 1.2 * small_mib,
        "its memory passes {MOST_MIB} MiB, or grows with the input"
    );
    Ok(())
}
