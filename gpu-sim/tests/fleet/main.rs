//! The real binary on simulated fleets, with real processes, sockets and a real store.
//!
//! Most tests that load a card are marked as slow, and run with `-- --ignored`. The verdicts of
//! many are also checked at once, from recorded observations: see [`scenario`].
#![allow(clippy::unwrap_used, clippy::panic)]

#[path = "../harness/mod.rs"]
mod harness;
#[macro_use]
mod scenario;
mod stored;

mod before_job;
mod courtesy;
mod faults;
mod gpu_check;
mod health;
mod hosts;
mod jobs;
mod load;
mod nccl;
mod on_the_node;
mod operations;
mod recovery;
mod rolling;
mod setups;
mod sign_off;
mod state;
mod suites;
mod triage;
mod wide;
