//! The binary on this machine's own memory and cores, with any real GPU hidden from it.
#![allow(clippy::unwrap_used)]

mod commands;
mod daemons;
mod guards;
mod live;
mod machine;
mod outputs;
mod pages;
mod port_watch;
mod record;
mod site;
mod tables;
mod upkeep;

use self::machine::Machine;
