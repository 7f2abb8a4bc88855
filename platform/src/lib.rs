//! All that differs by operating system. Internal to fleetctl: this crate's Rust API is not public.
//!
//! It is written for Linux. Its functions speak of what their callers want, such as "a file that
//! only its owner can read", and keep modes, descriptors and signals to themselves.

mod clock;
pub mod family;
pub mod folders;
pub mod hardware;
pub mod host;
pub mod interrupts;
pub mod kernel_log;
pub mod link_state;
pub mod listeners;
pub mod local_socket;
pub mod memory_limits;
pub mod neighbours;
mod netlink;
pub mod network_ports;
pub mod os_text;
mod permissions;
pub mod pipe;
pub mod process;
pub mod process_tree;
pub mod processes;
pub mod rdma;
pub mod shared_lock;
pub mod signal_relay;
pub mod tcp;
pub mod tee;
pub mod this_process;
pub mod thread_load;
pub mod users;

pub use clock::{boot_unix_ms, monotonic, unix_ms};
pub use permissions::{
    create_new_private, create_private_file, create_private_folder, restrict_to_owner, sync_folder,
    write_private, write_public,
};
