//! The facts, with typed ids and hostlists. Internal to fleetctl: the `.proto` files
//! are public, and this crate's Rust API is not.

mod clues;
pub mod digest;
mod facts;
pub mod hostlist;
pub mod ids;
mod live;
mod moment;
mod network;
pub mod outcome_table;
mod ranks;
pub mod ratings;
mod rolling;
mod selection;
pub mod tables;
mod test_kinds;
pub mod text;
mod timings;

#[allow(clippy::large_enum_variant, missing_docs, reason = "generated")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/fleetctl.v1.rs"));
}

pub use facts::{HARDWARE_SLOWDOWN, IDLE, POWER_BRAKE, THERMAL_CAP, THERMAL_SLOWDOWN};
pub use generated::*;
pub use network::BadListenRange;
pub use selection::{Selection, SelectionError};
pub use test_kinds::{TestCards, UnknownTest};
pub use timings::{Timings, TimingsError};

/// The most events that are read of one node's watch, the newest first. That is more than a week of
/// a node with 16 cards.
pub const MAX_HISTORY: usize = 50_000;
/// The largest gRPC message that a coordinator takes from a known caller.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// Raised when an agent and a coordinator can no longer work together.
pub const PROTOCOL: u32 = 1;

/// An agent that can run `Survey` and `Stress` tasks says so in its hello.
pub const BURN_IN_CAPABILITY: &str = "burn-in";
