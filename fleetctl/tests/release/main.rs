//! Today's binary against what earlier releases left behind and promised.
//!
//! Each folder in `fixtures/` was made by one release, as `README.md` describes. The tests use the
//! binary alone, and no other crate's Rust API, so that no refactor has a reason to edit them.

#![cfg(test)]

mod agent_files;
mod comparison;
mod harness;
mod interface;
mod store;
