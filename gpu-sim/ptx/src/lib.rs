//! Runs PTX, 32 lanes a step. Internal to fleetctl.
//!
//! [`Module::parse`] reads a module, and [`Machine::run_block`] runs one block of a kernel against
//! a [`Device`]. It knows the instructions that the shipped kernels use. Any other is an error when
//! the module is read, as is one that the module's own version or target does not allow.

mod arithmetic;
mod decode;
mod machine;
mod memory;
mod parse;
mod program;
mod tensor;
mod warp;

pub use machine::{Device, Effort, Fault, Launch, Machine, Problem};
pub use parse::ParseError;
pub use program::{Kernel, Lanes, Module, Unit};
pub use tensor::e4m3;
