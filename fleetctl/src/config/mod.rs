//! The settings that do not come from flags: operators' TOML files, and the environment.

pub mod file;
pub mod folders;
pub mod job;
pub mod rules;
pub mod suite;
pub mod suite_network;
pub mod text_file;
pub mod this_node;
pub mod topology;
