//! All that differs by operating system. Internal to fleetctl: this crate's Rust API is not public.

mod clock;
mod private_file;

pub use clock::unix_ms;
pub use private_file::write_private;
