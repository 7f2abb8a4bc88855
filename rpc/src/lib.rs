//! The gRPC clients and servers, a client's side of TLS, and coordinators' addresses.
//! Internal to fleetctl: the `.proto` files are public, and this crate's Rust API is not.

mod address;
mod codec;
pub mod tls;

#[allow(missing_docs, reason = "generated")]
mod generated {
    tonic::include_proto!("fleetctl.v1");
}

pub use address::{Address, AddressError, Addresses, ConnectError, root_cause};
pub use generated::*;

/// The compiled `.proto` files, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors"));
