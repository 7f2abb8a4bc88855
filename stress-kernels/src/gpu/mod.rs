//! The tests on a GPU.

mod arena;
mod ballots;
mod card;
mod compute;
mod copy;
mod cublas;
mod driver;
mod driver_error;
mod heater;
mod matmul;
mod memory;
mod peer;
mod pulse;
mod rig;
mod vote;
mod vote_kernels;

use std::time::Duration;

use fleet_proto::{Ending, ending};

pub use self::card::{Card, Kernel};
pub use self::driver::{cuda_version, driver_is_simulated, visible_uuids};
pub(crate) use self::peer::PeerRig;
pub(crate) use self::pulse::ROUND_TIME as PULSE_ROUND_TIME;
pub(crate) use self::rig::GpuRig;

/// A card that drives a display has a watchdog, which kills long launches.
const LONGEST_LAUNCH: Duration = Duration::from_millis(100);

fn too_little_memory() -> Ending {
    Ending::new(
        ending::Kind::Busy,
        "too little of the card's memory is free",
    )
}
