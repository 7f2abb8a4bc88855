//! The machinery for tests on a GPU: the CUDA driver, the card's memory, votes and products.

mod arena;
mod card;
mod compute;
mod cublas;
mod driver;
mod driver_error;
mod matmul;
mod memory;
mod needs;
mod rig;
mod vote;
mod vote_kernel;
mod warp_results;

use std::time::Duration;

use fleet_proto::{Ending, ending};

pub(crate) use self::arena::{LARGEST_CHUNK, Span};
pub(crate) use self::card::FarMemory;
pub use self::card::{Card, Grid, Kernel, MemoryInfo};
pub(crate) use self::compute::Compute;
pub use self::driver::{cuda_version, driver_is_simulated, visible_uuids};
pub(crate) use self::memory::CardMemory;
pub(crate) use self::needs::{Needs, ProductKind};
pub(crate) use self::rig::{Bench, GpuRig, GpuTest, Opened, Setup};
pub(crate) use self::vote::{MOST_IN_A_BATCH, Vote};
pub(crate) use self::vote_kernel::{Module, Referee, VoteKernel};
pub(crate) use self::warp_results::VoteCount;

/// A card that drives a display has a watchdog, which kills launches much longer than this.
const LONGEST_LAUNCH: Duration = Duration::from_millis(100);

/// How a task ends when the card has no room for a test.
pub(crate) fn too_little_memory() -> Ending {
    Ending::new(
        ending::Kind::Busy,
        "too little of the card's memory is free",
    )
}
