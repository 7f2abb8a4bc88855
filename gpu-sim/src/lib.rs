//! A fleet of GPUs, sound and broken, on any machine. Internal to fleetctl.
//!
//! Built as a shared library, this is `libcuda.so` and `libnvidia-ml.so.1`. Built as a Rust
//! library, it reads a [`Fleet`], lays it out on disk as a [`World`], and starts its processes as a
//! [`Cluster`]. No product crate depends on it.

mod card;
mod cluster;
mod driver;
mod fault;
mod fleet;
mod model;
mod node;
mod profile;
mod recording;
mod state;
mod supply;
mod sysfs;
mod world;

pub use cluster::{Cluster, beside_this_program};
pub use fleet::Fleet;
pub use state::{CardState, Client, Xid};
pub use world::World;
