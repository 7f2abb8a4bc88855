//! What runs on the silicon: the tests for GPUs and for the host, and the schedule that drives them.
//! Internal to fleetctl. Everything here runs inside a worker process, which may be killed at any time.

mod chain;
pub mod gpu;
pub mod host;
mod march;
mod pattern;
mod product;
mod ranges;
mod round;
mod schedule;
mod tensor;
mod truth;

use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Ending, Stress, ending};

/// The world outside the tests.
pub trait Supervisor: Sync {
    /// Time since the task began.
    fn elapsed(&self) -> Duration;
    /// Some work has just finished.
    fn alive(&self);
    fn observe(&self, fact: Fact);
    /// The device's temperature that long before its newest reading, if it is known.
    fn temperature(&self, ago: Duration) -> Option<i32>;
    /// By the newest reading.
    fn power_w(&self) -> Option<u32> {
        None
    }
    fn enter(&self, _stage: Stage) {}
    /// Whether the node's other cards are ready to pulse too.
    fn may_pulse(&self) -> bool {
        true
    }
}

/// Runs a task on its device, to the end.
pub fn run(stress: &Stress, seed: u64, supervisor: &dyn Supervisor) -> Ending {
    let outcome = match (&stress.gpu, &stress.peer) {
        (Some(card), Some(peer)) => gpu::PeerRig::open([card, peer], supervisor)
            .and_then(|mut rig| schedule::run(&mut rig, stress, seed, supervisor)),
        (Some(card), None) => gpu::GpuRig::open(card, stress, seed, supervisor)
            .and_then(|mut rig| schedule::run(&mut rig, stress, seed, supervisor)),
        (None, _) => host::HostRig::open(stress, supervisor)
            .and_then(|mut rig| schedule::run(&mut rig, stress, seed, supervisor)),
    };
    outcome
        .err()
        .unwrap_or_else(|| Ending::new(ending::Kind::Completed, ""))
}
