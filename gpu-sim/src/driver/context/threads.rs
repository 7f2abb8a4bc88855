//! The two threads of a context. One does the queued work, and the other keeps the card's shared
//! state and the context in step.

use std::time::{Duration, Instant};

use ptx_interpreter::{Fault, Launch, Problem};

use super::{Context, QueuedLaunch, Queues, RunningKernel, Work};
use crate::driver::cuda_error::*;
use crate::driver::silicon::{Ecc, Silicon};
use crate::driver::{Status, block_for_ever, lock};
use crate::fault::Kind;
use crate::state::{CardState, Draw, Xid};

/// How often the card's shared state hears of this process's load.
const HEARTBEAT: Duration = Duration::from_millis(25);
/// NVML's power is a mean over this long.
const POWER_WINDOW: Duration = Duration::from_secs(1);
/// A real card takes no processor time from the product, so the interpreter yields to it.
const NICENESS: i32 = 10;

fn is_recent(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time.elapsed() < POWER_WINDOW)
}

impl Queues {
    /// What the load has been made of, if there has been any since the last call.
    fn take_load(&mut self) -> Option<Draw> {
        let was_given_work = std::mem::take(&mut self.was_given_work);
        let is_working = self.running_kernel.is_some() && self.sticky_error.is_none();
        if !was_given_work && !is_working {
            return None;
        }
        let streams = self.streams.iter();
        let active_streams = streams.filter(|stream| is_recent(stream.last_launch));
        // On a crowded machine, one kernel can outlast the window.
        let is_on_tensor_cores = self
            .running_kernel
            .is_some_and(|kernel| kernel.on_tensor_cores);
        Some(Draw {
            on_tensor_cores: is_on_tensor_cores || is_recent(self.last_tensor_launch),
            on_two_streams: active_streams.count() > 1,
        })
    }
}

impl Context {
    /// Makes every later call fail, with this error unless there has been one before.
    fn ruin(&self, error: u32) {
        lock(&self.queues).sticky_error.get_or_insert(error);
        self.changed.notify_all();
    }

    /// Tells the card's state of the load, and learns its temperature. That goes on until the card
    /// is lost or has a new brown-out, which ruins the context.
    pub(super) fn follow_card(&self, brown_outs_before: u32) {
        loop {
            let load = lock(&self.queues).take_load();
            let state = self.node.update(&self.card, |state| {
                if let Some(draw) = load {
                    state.load(draw);
                }
            });
            match state {
                Ok(state) if !state.lost && state.brown_outs == brown_outs_before => {
                    lock(&self.queues).temperature_c = state.temperature_c;
                }
                _ => return self.ruin(LAUNCH_FAILED),
            }
            // These fail only when the fleet's folder has gone, which the next turn notices.
            self.node.strain_supply().ok();
            self.node.jolt_supply().ok();
            std::thread::sleep(HEARTBEAT);
        }
    }

    /// Does the queued work, until some of it fails.
    pub(super) fn execute(&self, mut silicon: Silicon) {
        rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS).ok();
        while let Some((stream, work)) = self.next_work() {
            match self.perform(stream, work, &mut silicon) {
                Ok(seconds) => {
                    let stream = &mut lock(&self.queues).streams[stream];
                    stream.clock_s += seconds;
                    stream.completed += 1;
                }
                Err(error) => return self.ruin(error),
            }
            self.changed.notify_all();
        }
        self.ruin(UNKNOWN);
    }

    /// Waits for work, and takes it from a stream that is chosen at random.
    fn next_work(&self) -> Option<(usize, Work)> {
        let is_idle =
            |queues: &mut Queues| queues.streams.iter().all(|stream| stream.queue.is_empty());
        let mut queues = self.changed.wait_while(lock(&self.queues), is_idle).ok()?;
        let streams = queues.streams.iter_mut().enumerate();
        let waiting: Vec<_> = streams
            .filter(|(_, stream)| !stream.queue.is_empty())
            .collect();
        let (index, stream) = lock(&self.random).choice(waiting)?;
        Some((index, stream.queue.pop_front()?))
    }

    /// Returns the modelled time of the work, in seconds.
    fn perform(&self, stream: usize, work: Work, silicon: &mut Silicon) -> Status<f64> {
        match work {
            Work::Record(event) => {
                let mut queues = self.queues()?;
                queues.events[event].at_s = Some(queues.streams[stream].clock_s);
                Ok(0.0)
            }
            Work::Copy(job) => job(self, silicon),
            Work::Library(job) => {
                let on_tensor_cores = true;
                self.queues()?.running_kernel = Some(RunningKernel { on_tensor_cores });
                let outcome = job(self, silicon);
                self.note_end_of_kernel(stream, on_tensor_cores);
                outcome
            }
            Work::Launch(launch) => self.run_kernel(stream, &launch, silicon),
        }
    }

    fn run_kernel(
        &self,
        stream: usize,
        queued: &QueuedLaunch,
        silicon: &mut Silicon,
    ) -> Status<f64> {
        let kernel = &queued.module.kernels[queued.kernel];
        let on_tensor_cores = kernel.has_matrix_products();
        self.queues()?.running_kernel = Some(RunningKernel { on_tensor_cores });
        let temperature = || self.temperature_c().ok();
        let temperature_c = temperature().unwrap_or(0.0);
        if self.card.suffers(Kind::Hang {}, temperature_c) {
            block_for_ever();
        }

        let launch = Launch {
            kernel,
            grid: queued.grid,
            block: queued.block,
            parameters: &queued.parameters,
        };
        let outcome = silicon.run(&launch, &mut lock(&self.memory), temperature);
        self.note_end_of_kernel(stream, silicon.used_tensor_cores());
        let ecc = std::mem::take(&mut silicon.ecc);
        self.count_ecc_errors(&ecc)?;
        match outcome {
            Ok(seconds) => Ok(seconds),
            Err(_) if ecc.uncorrected => Err(ECC_UNCORRECTABLE),
            Err(fault) => Err(self.raise(&kernel.name, &fault)),
        }
    }

    fn note_end_of_kernel(&self, stream: usize, used_tensor_cores: bool) {
        let mut queues = lock(&self.queues);
        queues.running_kernel = None;
        queues.streams[stream].last_launch = Some(Instant::now());
        if used_tensor_cores {
            queues.last_tensor_launch = Some(Instant::now());
        }
    }

    fn count_ecc_errors(&self, ecc: &Ecc) -> Status {
        if ecc.corrected == 0 && !ecc.uncorrected {
            return Ok(());
        }
        self.update_card(|state: &mut CardState| {
            state.ecc_corrected += ecc.corrected;
            if ecc.uncorrected {
                state.ecc_uncorrected += 1;
                let text = "An uncorrectable double bit error (DBE) has been detected.";
                state.xids.push(Xid::new(Xid::DOUBLE_BIT_ERROR, text));
            }
        })
    }

    /// Logs the Xid of a kernel's fault, and returns its CUDA error.
    fn raise(&self, kernel: &str, fault: &Fault) -> u32 {
        let (error, xid) = match fault.problem {
            Problem::OutOfBounds(_) => (ILLEGAL_ADDRESS, Xid::PAGE_FAULT),
            Problem::Misaligned(_) => (MISALIGNED_ADDRESS, Xid::ENGINE_EXCEPTION),
            Problem::Diverged => (ILLEGAL_INSTRUCTION, Xid::ENGINE_EXCEPTION),
        };
        let xid = Xid::new(xid, &format!("{kernel}: {fault}"));
        match self.update_card(|state| state.xids.push(xid)) {
            Ok(()) => error,
            Err(other) => other,
        }
    }
}
