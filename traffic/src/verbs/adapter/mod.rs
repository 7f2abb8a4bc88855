//! The boundary with libibverbs: one port of an adapter, and memory that it can reach.
//!
//! Nothing is ever freed, because a worker's exit does that. So the adapter cannot write to memory
//! that has been put to another use.
#![allow(unsafe_code, reason = "the boundary with libibverbs and CUDA")]

mod abi;
#[cfg(test)]
mod abi_test;
mod buffers;
mod connection;
mod library;
mod queue_pairs;

use std::ffi::{CStr, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;

use bytemuck::Zeroable;
use fleet_platform::rdma;
use fleet_proto::Ending;

pub(super) use self::buffers::{BUFFER_BYTES, GpuBuffer, HostBuffer};
pub(super) use self::connection::Connection;
use self::library::{Handle, Library};
pub(super) use self::queue_pairs::QueuePairs;
use super::setup;
use super::wire::Region;

/// An open adapter, and the port of it that is under test.
pub(super) struct Adapter {
    library: Library,
    context: *mut abi::Context,
    domain: Handle,
    /// The kernel's name for the adapter.
    name: String,
    port_number: u8,
    /// Its folder in sysfs.
    folder: PathBuf,
}

/// What an active port says of itself.
pub(super) struct PortState {
    pub is_ethernet: bool,
    pub lid: u16,
    /// From 1 for 256 bytes to 5 for 4,096.
    pub mtu: u8,
    /// Its packets need a global route header even within the subnet, as some virtual ports' do.
    pub needs_global_route: bool,
}

/// What a call returned, or the system's error if that is null.
fn created<T>(pointer: *mut T) -> io::Result<*mut T> {
    if pointer.is_null() {
        Err(io::Error::last_os_error())
    } else {
        Ok(pointer)
    }
}

/// The result of a call that returns an error's number. A few drivers return -1, and set `errno`.
fn outcome(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.saturating_abs())),
    }
}

fn text_of(field: &[c_char]) -> String {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(field));
    text.unwrap_or_default().to_string_lossy().into()
}

/// The adapter's name and the port's number, from a name such as `mlx5_3` or `mlx4_0:2`.
fn split_port_name(port: &str) -> (&str, u8) {
    let numbered = port.rsplit_once(':');
    let numbered = numbered.and_then(|(name, number)| Some((name, number.parse().ok()?)));
    numbered.unwrap_or((port, 1))
}

fn find_device(library: &Library, name: &str) -> Option<*mut abi::Device> {
    let mut count = 0;
    // SAFETY: the call gives null, or a list of `count` devices, which is never freed.
    unsafe {
        let list = created((library.get_device_list)(&mut count)).ok()?;
        let devices = std::slice::from_raw_parts(list, count.try_into().ok()?);
        let mut devices = devices.iter().copied();
        devices.find(|&device| text_of(&(*device).name) == name)
    }
}

impl Adapter {
    /// Opens the adapter that has this port, and moves the calling thread to the cores near it.
    pub(super) fn open(port: &str) -> Result<Self, Ending> {
        let (name, port_number) = split_port_name(port);
        let library = Library::load()?;
        let Some(device) = find_device(&library, name) else {
            return Err(setup::not_listed(name, &rdma::access(name)));
        };
        // SAFETY: the device is one of the library's list.
        let folder = PathBuf::from(text_of(unsafe { &(*device).ibdev_path }));
        // Memory on the other socket would measure the link between the sockets.
        rdma::stay_near(&folder);

        // SAFETY: as above.
        let context = created(unsafe { (library.open_device)(device) })
            .map_err(|error| setup::cannot_open(name, &rdma::access(name), &error))?;
        // SAFETY: the context is open.
        let domain = created(unsafe { (library.alloc_pd)(context) })
            .map_err(|error| setup::refused(name, "ibv_alloc_pd", &error))?;
        Ok(Self {
            library,
            context,
            domain,
            name: name.into(),
            port_number,
            folder,
        })
    }

    /// The state of the port, which has to be active.
    pub(super) fn port_state(&self, port: &str) -> Result<PortState, Ending> {
        let mut found = abi::PortAttributes::zeroed();
        // SAFETY: the context is open, and the structure is at least as large as the library's.
        let status =
            unsafe { (self.library.query_port)(self.context, self.port_number, &mut found) };
        outcome(status).map_err(|error| setup::refused(port, "ibv_query_port", &error))?;
        let is_ethernet = found.link_layer == abi::IBV_LINK_LAYER_ETHERNET;
        if found.state != abi::IBV_PORT_ACTIVE {
            return Err(setup::not_active(port, found.state));
        }
        if !is_ethernet && found.lid == 0 {
            return Err(setup::no_lid(port));
        }
        Ok(PortState {
            is_ethernet,
            lid: found.lid,
            mtu: found.active_mtu as u8,
            needs_global_route: found.flags & abi::IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    /// The port's GIDs.
    pub(super) fn gids(&self) -> Vec<rdma::Gid> {
        rdma::gids(&self.folder, self.port_number)
    }

    /// Lets the adapter use this memory, of the host or of a GPU.
    ///
    /// # Safety
    ///
    /// The memory must never be freed, and must not be borrowed while the adapter writes to it.
    unsafe fn register(&self, address: u64, bytes: usize, access: u32) -> io::Result<Region> {
        let start = address as *mut _;
        // SAFETY: the domain is live, and the caller vouches for the memory.
        unsafe {
            let registered = match self.library.reg_mr_iova2 {
                Some(register) => register(self.domain, start, bytes, address, access),
                None => {
                    let access = access & !abi::IBV_ACCESS_RELAXED_ORDERING;
                    (self.library.reg_mr)(self.domain, start, bytes, access)
                }
            };
            region_of(registered, address)
        }
    }

    /// Lets the adapter use the memory of a dma-buf, which the GPU knows at `address`.
    fn register_dma_buf(
        &self,
        file: BorrowedFd<'_>,
        address: u64,
        bytes: usize,
        access: u32,
    ) -> io::Result<Region> {
        let too_old = || io::Error::other("libibverbs is older than version 34");
        let register = self.library.reg_dmabuf_mr.ok_or_else(too_old)?;
        // SAFETY: the domain is live, and the kernel keeps the memory while it is registered.
        unsafe {
            let registered = register(self.domain, 0, bytes, address, file.as_raw_fd(), access);
            region_of(registered, address)
        }
    }
}

/// # Safety
///
/// `registered` must be what a call that registers memory has just returned.
unsafe fn region_of(registered: *mut abi::MemoryRegion, address: u64) -> io::Result<Region> {
    // SAFETY: it is not null, so it is a live region.
    let registered = unsafe { &*created(registered)? };
    Ok(Region {
        address,
        local_key: registered.lkey,
        remote_key: registered.rkey,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_without_a_number_is_the_first_port() {
        assert_eq!(split_port_name("mlx5_3"), ("mlx5_3", 1));
        assert_eq!(split_port_name("mlx4_0:2"), ("mlx4_0", 2));
        assert_eq!(split_port_name("odd:name"), ("odd:name", 1));
    }

    #[test]
    fn an_adapter_that_is_not_there_is_a_fault_of_set_up_with_or_without_the_library() {
        let ending = Adapter::open("no_such_adapter").err().unwrap();
        assert_eq!(ending.kind(), fleet_proto::ending::Kind::Setup);
        assert_ne!(ending.remedy, "");
    }
}
