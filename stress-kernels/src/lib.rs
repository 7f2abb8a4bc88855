//! What runs on the silicon: the tests for GPUs and for the host, and the schedule that drives
//! them.
//!
//! Each test is one file in `catalogue/`. The other modules are the machinery that tests share.
//! Everything here runs inside a worker process, which may be killed at any time. The crate is
//! internal to fleetctl.

mod catalogue;
mod chain;
mod digest;
pub mod gpu;
pub mod host;
mod pattern;
mod product;
mod ranges;
mod round;
mod schedule;
mod sweep;
mod tensor;

use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Ending, Stress, ending};

use self::catalogue::peer::PeerRig;
pub use self::catalogue::{has_own_kernels, summary};
use self::gpu::{GpuRig, Opened};
use self::host::HostRig;

/// What the tests need from the process that runs them: a clock, sensors, and a place to report.
pub trait Supervisor: Sync {
    /// The time since the task began.
    fn elapsed(&self) -> Duration;

    /// Says that some work has just finished, so the device has not hung.
    fn alive(&self);

    /// Reports something that a test has seen.
    fn observe(&self, fact: Fact);

    /// The device's temperature in degrees C, that long before its newest reading, if it is known.
    fn temperature(&self, ago: Duration) -> Option<i32>;

    /// The power that the device drew at its newest reading, if it has a sensor.
    fn power_w(&self) -> Option<u32> {
        None
    }

    /// Says that the task has reached a new stage.
    fn enter(&self, _stage: Stage) {}

    /// Whether the node's other cards are ready to pulse too.
    fn may_pulse(&self) -> bool {
        true
    }
}

/// Runs a task on its device, and says how it ended.
///
/// Wrong values are reported to the supervisor as they are found. A task that found some has still
/// completed.
pub fn run(stress: &Stress, seed: u64, supervisor: &dyn Supervisor) -> Ending {
    match run_to_completion(stress, seed, supervisor) {
        Ok(remark) => Ending::new(ending::Kind::Completed, remark),
        Err(failure) => failure,
    }
}

/// Returns a remark for the report, which is empty if the whole schedule ran.
fn run_to_completion(
    stress: &Stress,
    seed: u64,
    supervisor: &dyn Supervisor,
) -> Result<&'static str, Ending> {
    match (&stress.gpu, &stress.peer) {
        (Some(card), Some(peer)) => {
            let mut rig = PeerRig::open(card, peer, supervisor)?;
            schedule::run(&mut rig, stress, seed, supervisor)?;
        }
        (Some(card), None) => match GpuRig::open(card, stress, seed, supervisor)? {
            Opened::Ready(mut rig) => schedule::run(&mut *rig, stress, seed, supervisor)?,
            Opened::BadLink => return Ok("copies arrive damaged, so nothing else was tested"),
        },
        (None, _) => {
            let mut rig = HostRig::open(stress, supervisor)?;
            schedule::run(&mut rig, stress, seed, supervisor)?;
        }
    }
    Ok("")
}
