//! Watches the jobs for a while. One look cannot tell a job that hangs from one that works.

use std::time::Duration;

use fleet_platform::processes::{self, Activity};
use fleet_proto::gap::Kind;
use fleet_proto::process_snapshot::State;
use fleet_proto::stack::Frame;
use fleet_proto::{Collectives, Gap, JobSnapshot, Look, ProcessSnapshot, Stack};
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

use super::discovery::FoundJob;
use super::process_table::{Entry, Program};
use super::{blocking, flight_recorder, note_gap, py_spy, ras};

/// How often each process is sampled, at even intervals.
const SAMPLES: u32 = 5;
/// The node's processors are the job's, so few ranks are asked or read at once.
const SOURCES_AT_ONCE: usize = 8;
/// How long a rank waits for its turn among those. After that, it is passed over once.
const TURN_DEADLINE: Duration = Duration::from_secs(10);
/// No sample but the last is begun this long after the watch should have ended.
const OVERRUN: Duration = Duration::from_secs(10);
const KERNEL_DEADLINE: Duration = Duration::from_secs(5);

/// The jobs, with all that was seen of them.
pub(super) struct Watched {
    pub jobs: Vec<JobSnapshot>,
    pub time: Duration,
}

/// What the kernel says of a process at one moment.
#[derive(Clone)]
struct Pulse {
    activity: Activity,
    cpu_ms: u64,
    switches: Option<u64>,
    kernel_function: Option<String>,
}

/// All that has been seen of one process so far.
struct Subject<'a> {
    entry: &'a Entry,
    snapshot: &'a mut ProcessSnapshot,
    turns: &'a Semaphore,
    pulses: Vec<Pulse>,
    has_ended: bool,
    stack_gap: Option<Gap>,
    recorder_gap: Option<Gap>,
}

pub(super) async fn watch(jobs: Vec<FoundJob>, look: &Look) -> Watched {
    let turns = Semaphore::new(SOURCES_AT_ONCE);
    let began = Instant::now();
    let jobs = join_all(jobs.into_iter().map(|job| watch_job(job, look, &turns))).await;
    Watched {
        jobs,
        time: began.elapsed().min(look.watch()),
    }
}

async fn watch_job(job: FoundJob, look: &Look, turns: &Semaphore) -> JobSnapshot {
    let FoundJob {
        mut snapshot,
        entries,
    } = job;
    let asks_ras = !look.spares_ras || has_first_or_last_rank(&snapshot);
    let ras = async {
        if asks_ras {
            ask_ras_twice(&entries, look.watch()).await.map(Some)
        } else {
            Ok(None)
        }
    };
    let processes = entries.iter().zip(&mut snapshot.processes);
    let subjects = processes.map(|(entry, process)| Subject::new(entry, process, turns));
    let samples = join_all(subjects.map(|subject| subject.watch(look.watch())));
    let (ras, gaps) = tokio::join!(ras, samples);

    for gap in gaps.into_iter().flatten() {
        note_gap(&mut snapshot.gaps, gap);
    }
    match ras {
        Ok(collectives) => snapshot.ras = collectives,
        Err(gap) => note_gap(&mut snapshot.gaps, gap),
    }
    snapshot
}

fn has_first_or_last_rank(job: &JobSnapshot) -> bool {
    let mut ranks = job.processes.iter().filter_map(|process| process.rank);
    ranks.any(|rank| rank == 0 || rank + 1 == job.world_size)
}

/// Counts differ between ranks in a sound job too, so one answer says little.
async fn ask_ras_twice(entries: &[Entry], watch: Duration) -> Result<Collectives, Gap> {
    let mut answers = ras::ask(entries).await?;
    tokio::time::sleep(watch).await;
    answers.extend(ras::ask(entries).await?);
    ras::read(answers).await
}

impl<'a> Subject<'a> {
    fn new(entry: &'a Entry, snapshot: &'a mut ProcessSnapshot, turns: &'a Semaphore) -> Self {
        Self {
            entry,
            snapshot,
            turns,
            pulses: Vec::new(),
            has_ended: false,
            stack_gap: None,
            recorder_gap: None,
        }
    }

    /// Fills in the process's snapshot, and gives what is missing from it.
    async fn watch(mut self, watch: Duration) -> Vec<Gap> {
        self.ask_flight_recorder().await;
        let began = Instant::now();
        for sample in 0..SAMPLES {
            let is_last = sample + 1 == SAMPLES;
            if !is_last && began.elapsed() > watch + OVERRUN {
                continue;
            }
            sleep_until(began + watch * sample / (SAMPLES - 1)).await;
            self.take_pulse().await;
            if self.has_ended {
                break;
            }
            self.take_stack().await;
        }
        self.ask_flight_recorder().await;
        self.sum_up()
    }

    /// Gives `None` if the turn does not come.
    async fn in_turn<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let _turn = timeout(TURN_DEADLINE, self.turns.acquire()).await.ok()?;
        Some(work.await)
    }

    async fn take_pulse(&mut self) {
        let Entry {
            pid, start_ticks, ..
        } = *self.entry;
        match blocking::within(KERNEL_DEADLINE, move || pulse(pid, start_ticks)).await {
            Some(Some(pulse)) => self.pulses.push(pulse),
            Some(None) => self.has_ended = true,
            None => {}
        }
    }

    async fn take_stack(&mut self) {
        // py-spy may fail to read a stack that changes under it, so only that is tried again.
        let is_hopeless = |gap: &Gap| gap.kind() != Kind::PySpyFailed;
        if self.entry.program != Program::Python || self.stack_gap.as_ref().is_some_and(is_hopeless)
        {
            return;
        }
        match self.in_turn(py_spy::main_stack(self.entry.pid)).await {
            Some(Ok(frames)) => add_sample(&mut self.snapshot.stacks, frames),
            Some(Err(gap)) => self.stack_gap = Some(gap),
            None => self.stack_gap = Some(Gap::new(Kind::PySpyFailed, "it was too slow")),
        }
    }

    /// Keeps the newest answer, and the progress of them all.
    async fn ask_flight_recorder(&mut self) {
        let Some(rank) = self.snapshot.rank else {
            return;
        };
        if self.entry.program != Program::Python || self.recorder_gap.is_some() || self.has_ended {
            return;
        }
        let answer = self.in_turn(flight_recorder::ask(self.entry, rank)).await;
        let no_turn = || Gap::new(Kind::FlightRecorderFailed, "other ranks were too slow");
        match answer.unwrap_or_else(|| Err(no_turn())) {
            Ok(newest) => {
                let recorder = self.snapshot.flight_recorder.get_or_insert_default();
                recorder.ranks = newest.ranks;
                recorder.progress.extend(newest.progress);
            }
            Err(gap) => self.recorder_gap = Some(gap),
        }
    }

    fn sum_up(self) -> Vec<Gap> {
        let was_always = |activity: Activity| {
            self.pulses.len() > 1 && self.pulses.iter().all(|pulse| pulse.activity == activity)
        };
        let snapshot = self.snapshot;
        if self.has_ended {
            snapshot.set_state(State::Ended);
            return Vec::new();
        } else if was_always(Activity::Stopped) {
            snapshot.set_state(State::Stopped);
        } else if was_always(Activity::InKernel) {
            snapshot.set_state(State::InKernel);
        }
        if let [first, .., last] = &self.pulses[..] {
            let switches = last.switches.zip(first.switches);
            snapshot.switches = switches.map(|(now, then)| now.saturating_sub(then));
            snapshot.cpu_ms = last.cpu_ms.saturating_sub(first.cpu_ms);
            snapshot.kernel_function = last.kernel_function.clone().unwrap_or_default();
        }
        let samples: u32 = snapshot.stacks.iter().map(|stack| stack.samples).sum();
        let stack_gap = self.stack_gap.filter(|_| samples < 2);
        stack_gap.into_iter().chain(self.recorder_gap).collect()
    }
}

/// Gives `None` if the process has ended, whatever has its id now.
fn pulse(pid: u32, start_ticks: u64) -> Option<Pulse> {
    let status = processes::status(pid)?;
    if status.start_ticks != start_ticks || status.activity == Activity::Ended {
        return None;
    }
    Some(Pulse {
        activity: status.activity,
        cpu_ms: status.cpu_ms,
        // A sandbox that does not count them gives 0 for ever.
        switches: processes::accounting(pid)?
            .switches
            .filter(|&switches| switches > 0),
        kernel_function: processes::kernel_function(pid),
    })
}

fn add_sample(stacks: &mut Vec<Stack>, frames: Vec<Frame>) {
    match stacks.iter_mut().find(|stack| stack.frames == frames) {
        Some(known) => known.samples += 1,
        None => stacks.push(Stack { frames, samples: 1 }),
    }
}
