//! libibverbs, loaded at run time, so that a node without RDMA does not need it.

use std::ffi::{CStr, c_char, c_int, c_void};

use fleet_proto::Ending;

use super::abi::{
    Context, Device, InitAttributes, MemoryRegion, PortAttributes, QueuePair, QueuePairAttributes,
};
use crate::verbs::setup;

/// A protection domain or a completion queue, which is only ever handed back to the library.
pub(super) type Handle = *mut c_void;

type Register = unsafe extern "C" fn(Handle, *mut c_void, usize, u32) -> *mut MemoryRegion;
type RegisterAt = unsafe extern "C" fn(Handle, *mut c_void, usize, u64, u32) -> *mut MemoryRegion;
type RegisterDmaBuf =
    unsafe extern "C" fn(Handle, u64, usize, u64, c_int, u32) -> *mut MemoryRegion;

/// The library's functions, by their names without `ibv_`. It is never unloaded.
#[derive(Clone, Copy)]
pub(super) struct Library {
    pub get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut Device,
    pub open_device: unsafe extern "C" fn(*mut Device) -> *mut Context,
    pub query_port: unsafe extern "C" fn(*mut Context, u8, *mut PortAttributes) -> c_int,
    pub alloc_pd: unsafe extern "C" fn(*mut Context) -> Handle,
    pub create_cq: unsafe extern "C" fn(*mut Context, c_int, Handle, Handle, c_int) -> Handle,
    pub create_qp: unsafe extern "C" fn(Handle, *mut InitAttributes) -> *mut QueuePair,
    pub modify_qp: unsafe extern "C" fn(*mut QueuePair, *mut QueuePairAttributes, c_int) -> c_int,
    pub reg_mr: Register,
    /// Since rdma-core 28. Only this one takes the flag for relaxed ordering.
    pub reg_mr_iova2: Option<RegisterAt>,
    /// Since rdma-core 34.
    pub reg_dmabuf_mr: Option<RegisterDmaBuf>,
    wc_status_str: unsafe extern "C" fn(u32) -> *const c_char,
}

impl Library {
    pub(super) fn load() -> Result<Self, Ending> {
        Self::load_from("libibverbs.so.1").map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            setup::no_library(&cause.to_string())
        })
    }

    fn load_from(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: loading runs only the library's own initialisers. Each type is the signature in
        // verbs.h, and the library is leaked, so the functions stay where they are.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(name)?));
            Ok(Self {
                get_device_list: *library.get("ibv_get_device_list")?,
                open_device: *library.get("ibv_open_device")?,
                query_port: *library.get("ibv_query_port")?,
                alloc_pd: *library.get("ibv_alloc_pd")?,
                create_cq: *library.get("ibv_create_cq")?,
                create_qp: *library.get("ibv_create_qp")?,
                modify_qp: *library.get("ibv_modify_qp")?,
                reg_mr: *library.get("ibv_reg_mr")?,
                reg_mr_iova2: library.get("ibv_reg_mr_iova2").ok().map(|found| *found),
                reg_dmabuf_mr: library.get("ibv_reg_dmabuf_mr").ok().map(|found| *found),
                wc_status_str: *library.get("ibv_wc_status_str")?,
            })
        }
    }

    /// The library's words for the status of a completion.
    pub(super) fn describe_status(&self, status: u32) -> String {
        // SAFETY: it gives a static C string for any number.
        let text = unsafe { CStr::from_ptr((self.wc_status_str)(status)) };
        text.to_string_lossy().into()
    }
}
