//! Measures the host's march beside stressapptest, and beside the same reads and writes with no
//! check.
//!
//! What a shared machine's memory gives can halve from one second to the next. So the march and the
//! unchecked loop take turns, one round each, in one process, and each round is held against its
//! neighbour.
#![allow(unsafe_code, reason = "the vector boundary")]

use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fleet_proto::observation::Fact;
use fleet_proto::{Stress, Test, TestPlan, ending};
use memmap2::MmapMut;
use stress_kernels::Supervisor;
use stress_kernels::host::{Cores, together};

/// Each run takes its memory afresh, since some pages are slower than others.
const RUNS: usize = 7;
const ROUNDS: u32 = 12;
const BYTES_PER_THREAD: usize = 1 << 30;
const MOST_THREADS: usize = 4;
/// How long stressapptest runs for.
const SECONDS: u64 = 4;
/// Five of a round's six passes read, and speeds are given in bytes read.
const READING_PASSES: f64 = 5.0;
const LEAST_TIMES_STRESSAPPTEST: f64 = 1.5;
const LEAST_SHARE_OF_UNCHECKED: f64 = 0.9;
const MIB: f64 = (1 << 20) as f64;
const PAGE_BYTES: isize = 4096;

/// A cache line.
type Line = [u64; 8];

/// Runs the unchecked loop whenever the march has finished a round.
struct Turns {
    began: Instant,
    state: Mutex<State>,
}

struct State {
    /// The memory of the unchecked loop: one map for each core.
    maps: Vec<(usize, MmapMut)>,
    /// The time of all the march's rounds so far.
    march_so_far: Duration,
    rounds: Vec<RoundTimes>,
}

/// What one round of the march took, and the unchecked loop just after it.
struct RoundTimes {
    march_seconds: f64,
    unchecked_seconds: f64,
}

/// The figures of one run. The speeds are in MiB/s.
struct Run {
    march: f64,
    stressapptest: f64,
    unchecked: f64,
    /// The march's speed as a share of the unchecked loop's, round against round.
    share_of_unchecked: f64,
}

impl Supervisor for Turns {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn alive(&self) {}

    fn observe(&self, fact: Fact) {
        let Fact::Tally(tally) = fact else {
            return;
        };
        let Ok(mut state) = self.state.lock() else {
            return;
        };
        let march_so_far = Duration::from_nanos(tally.busy_ns);
        let march_time = march_so_far - state.march_so_far;
        state.march_so_far = march_so_far;

        let began = Instant::now();
        let jobs = state.maps.iter_mut().map(|(core, map)| (*core, map));
        if together(jobs, |_, map| fastest_passes(bytemuck::cast_slice_mut(map))).is_ok() {
            state.rounds.push(RoundTimes {
                march_seconds: march_time.as_secs_f64(),
                unchecked_seconds: began.elapsed().as_secs_f64(),
            });
        }
    }

    fn temperature(&self, _: Duration) -> Option<i32> {
        None
    }
}

/// Takes one thread's memory, on huge pages as the march does.
fn huge_pages() -> std::io::Result<MmapMut> {
    let mut map = MmapMut::map_anon(BYTES_PER_THREAD)?;
    map.advise(memmap2::Advice::HugePage).ok();
    map.fill(1);
    Ok(map)
}

/// Runs the march and the unchecked loop in turn on these cores.
fn take_turns(cores: &[usize]) -> Result<Vec<RoundTimes>> {
    let jobs = cores.iter().map(|&core| (core, ()));
    let taken = together(jobs, |core, ()| huge_pages().map(|map| (core, map)))
        .map_err(|ending| anyhow::anyhow!(ending.detail))?;
    let maps = taken.into_iter().collect::<Result<_, _>>()?;
    let state = State {
        maps,
        march_so_far: Duration::ZERO,
        rounds: Vec::new(),
    };
    let turns = Turns {
        began: Instant::now(),
        state: Mutex::new(state),
    };
    let stress = Stress {
        tests: vec![TestPlan {
            test: Test::March.into(),
            min_rounds: ROUNDS,
            first_round: 0,
        }],
        memory_bytes: (cores.len() * BYTES_PER_THREAD) as u64,
        ..Stress::default()
    };
    // On a thread of its own, since it lowers the priority of the one that it runs on.
    let ending = std::thread::scope(|scope| {
        scope
            .spawn(|| stress_kernels::run(&stress, 1, &turns))
            .join()
    });
    let ending = ending.ok().context("the march failed")?;
    ensure!(
        ending.kind() == ending::Kind::Completed,
        "{}",
        ending.detail
    );
    let state = turns
        .state
        .into_inner()
        .ok()
        .context("the unchecked loop failed")?;
    Ok(state.rounds)
}

/// Runs stressapptest, and returns the MiB/s that it read.
fn stressapptest(bytes: u64, threads: u32) -> Result<f64> {
    let arguments = format!("-M {} -m {threads} -s {SECONDS}", bytes >> 20);
    let output = crate::output_of(Command::new("stressapptest").args(arguments.split(' ')))?;
    let line = output.lines().find(|line| line.contains("Memory Copy:"));
    let last_word = line
        .and_then(|line| line.rsplit(' ').next())
        .context("stressapptest gave no rate")?;
    let rate: f64 = last_word.trim_end_matches("MB/s").parse()?;
    // It counts each byte twice, as read and as written.
    Ok(rate / 2.0)
}

/// Asks for the line a page further on, as the march does. Without that, this loop would be no
/// ceiling for it.
#[inline(always)]
#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused_variables, reason = "the march fetches ahead only there")
)]
fn fetch_ahead(line: &Line, bytes: isize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it faults on no address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast::<i8>().wrapping_offset(bytes));
    }
}

#[inline(always)]
fn flip(line: &mut Line, ahead_bytes: isize) {
    fetch_ahead(line, ahead_bytes);
    line.iter_mut().for_each(|word| *word = !*word);
}

/// The march's six passes: one writes, four read and write, and one reads.
#[inline(always)]
fn passes(words: &mut [u64]) {
    use std::hint::black_box;
    black_box(&mut *words)
        .iter_mut()
        .zip(0..)
        .for_each(|(word, number)| *word = number);
    let lines: &mut [Line] = words.as_chunks_mut().0;
    for _ in 0..2 {
        black_box(&mut *lines)
            .iter_mut()
            .for_each(|line| flip(line, PAGE_BYTES));
    }
    for _ in 0..2 {
        black_box(&mut *lines)
            .iter_mut()
            .rev()
            .for_each(|line| flip(line, -PAGE_BYTES));
    }
    let mut all = Line::default();
    for line in black_box(&*lines).iter().rev() {
        fetch_ahead(line, -PAGE_BYTES);
        all = std::array::from_fn(|lane| all[lane] ^ line[lane]);
    }
    black_box(all);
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

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Makes one run on these cores, and prints its figures.
fn measure(cores: &[usize]) -> Result<Run> {
    let bytes = (cores.len() * BYTES_PER_THREAD) as u64;
    let rounds = take_turns(cores)?;
    let mib_read = READING_PASSES * bytes as f64 / MIB;
    let shares = rounds
        .iter()
        .map(|round| round.unchecked_seconds / round.march_seconds);
    let run = Run {
        march: mib_read / median(rounds.iter().map(|round| round.march_seconds)),
        unchecked: mib_read / median(rounds.iter().map(|round| round.unchecked_seconds)),
        share_of_unchecked: median(shares),
        stressapptest: stressapptest(bytes, cores.len() as u32)?,
    };
    println!(
        "{} MiB, {} threads: march {:.0}, stressapptest {:.0}, unchecked {:.0} MiB/s; share {:.0}%",
        bytes >> 20,
        cores.len(),
        run.march,
        run.stressapptest,
        run.unchecked,
        100.0 * run.share_of_unchecked
    );
    Ok(run)
}

/// Runs the benchmark, and fails if the march misses either of its goals.
pub fn run() -> Result<()> {
    if cfg!(debug_assertions) {
        return crate::again_in_release();
    }
    let cores = Cores::find().map_err(|ending| anyhow::anyhow!(ending.detail))?;
    let cores = &cores.ids[..cores.at_once.min(MOST_THREADS)];
    let mut affinity = rustix::thread::CpuSet::new();
    for &core in cores {
        affinity.set(core);
    }
    rustix::thread::sched_setaffinity(None, &affinity)?;

    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push(measure(cores)?);
    }
    let median_of = |figure: fn(&Run) -> f64| median(runs.iter().map(figure));
    let march = median_of(|run| run.march);
    let peer = median_of(|run| run.stressapptest);
    let unchecked = median_of(|run| run.unchecked);
    let times = median_of(|run| run.march / run.stressapptest);
    let share = median_of(|run| run.share_of_unchecked);
    println!(
        "Medians: march {march:.0} MiB/s, {times:.2} times stressapptest's {peer:.0}, \
         {:.0}% of the unchecked {unchecked:.0}",
        100.0 * share
    );
    ensure!(
        times >= LEAST_TIMES_STRESSAPPTEST,
        "that is less than {LEAST_TIMES_STRESSAPPTEST} times stressapptest"
    );
    ensure!(
        share >= LEAST_SHARE_OF_UNCHECKED,
        "the check costs too much"
    );
    Ok(())
}
