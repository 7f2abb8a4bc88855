//! The facts and the gRPC contract, with ids and hostlists. Internal to fleetctl: the `.proto` files
//! are public, and this crate's Rust API is not.

mod address;
mod facts;
pub mod hostlist;
pub mod ids;
mod moment;
mod selection;
pub mod tables;
mod test_kinds;
pub mod text;

#[allow(clippy::large_enum_variant, reason = "generated")]
mod generated {
    tonic::include_proto!("fleetctl.v1");
}

pub use address::{Address, root_cause};
pub use facts::{IDLE, POWER_BRAKE, THERMAL_CAP, THERMAL_SLOWDOWN, unix_ms};
pub use generated::*;
pub use selection::Selection;

/// Raised when an agent and a coordinator can no longer work together.
pub const PROTOCOL: u32 = 1;

/// An agent that can run `Survey` and `Stress` tasks says so in its hello.
pub const BURN_IN_CAPABILITY: &str = "burn-in";
