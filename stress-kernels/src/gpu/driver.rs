//! The CUDA driver library: how it is called, and how a card is found in it.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::ffi::{CStr, c_void};

use cudarc::driver::sys;
use fleet_proto::{Ending, ending};

use super::driver_error::{NO_DEVICE, explain};

/// Calls the driver, and keeps its answer as a number: a newer driver gives some that the enum
/// lacks.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the library is present, and each caller passes live handles and buffers of the
        // stated size.
        let code = unsafe { sys::$function($($argument),*) } as u32;
        $crate::gpu::driver::outcome(stringify!($function), code)
    }};
}
pub(super) use call;

/// Turns the status of a call into a result.
pub(super) fn outcome(function: &str, code: u32) -> Result<(), Ending> {
    if code == 0 {
        Ok(())
    } else {
        Err(explain(function, code, &error_name(code)))
    }
}

/// The driver's own name for an error, such as `CUDA_ERROR_ILLEGAL_ADDRESS`.
fn error_name(code: u32) -> String {
    type GetName = unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32;
    let mut name = std::ptr::null();
    // SAFETY: this is the signature in cuda.h, with the enum as its number. The name is a static C
    // string.
    unsafe {
        let known = sys::culib()
            .get::<GetName>("cuGetErrorName")
            .is_ok_and(|get| get(code, &mut name) == 0);
        if known && !name.is_null() {
            CStr::from_ptr(name).to_string_lossy().into()
        } else {
            "unknown".into()
        }
    }
}

/// Whether the driver library is gpu-sim's. It does not initialise CUDA.
pub fn driver_is_simulated() -> bool {
    // SAFETY: loading the driver library runs only its own initialisers, and the symbol is not
    // called.
    unsafe { sys::is_culib_present() && sys::culib().get::<*const c_void>("gpuSimVersion").is_ok() }
}

/// The newest CUDA that the driver supports, where 12040 means 12.4.
pub fn cuda_version() -> Result<u32, Ending> {
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version))?;
    Ok(version.max(0) as u32)
}

/// Loads the driver library and starts CUDA.
pub(super) fn initialise() -> Result<(), Ending> {
    // SAFETY: it only tries to load the library. Without this check cudarc panics.
    if !unsafe { sys::is_culib_present() } {
        let detail = "the CUDA driver library, libcuda.so.1, was not found";
        let remedy = "Install the driver's compute libraries. In a container, set \
                      NVIDIA_DRIVER_CAPABILITIES=compute,utility.";
        return Err(Ending::new(ending::Kind::Setup, detail).with_remedy(remedy));
    }
    call!(cuInit(0))
}

/// A card that CUDA shows.
struct Device {
    handle: sys::CUdevice,
    /// Its UUID, as NVML writes it.
    uuid: String,
}

fn devices() -> Result<Vec<Device>, Ending> {
    let mut count = 0;
    call!(cuDeviceGetCount(&mut count))?;
    let mut devices = Vec::new();
    for ordinal in 0..count {
        let mut handle = 0;
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        call!(cuDeviceGet(&mut handle, ordinal))?;
        call!(cuDeviceGetUuid(&mut uuid, handle))?;
        let hex = uuid.bytes.map(|byte| format!("{byte:02x}")).concat();
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]);
        devices.push(Device {
            handle,
            uuid: format!("GPU-{}", groups.join("-")),
        });
    }
    Ok(devices)
}

/// The UUIDs of the cards that `CUDA_VISIBLE_DEVICES` leaves. Only CUDA knows what its numbers
/// mean.
pub fn visible_uuids() -> Result<Vec<String>, Ending> {
    match initialise() {
        Ok(()) => Ok(devices()?.into_iter().map(|device| device.uuid).collect()),
        Err(error) if error.cuda_error == Some(NO_DEVICE) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Finds a card by its UUID. CUDA and NVML number cards differently, so nothing else would do.
pub(super) fn find(uuid: &str) -> Result<sys::CUdevice, Ending> {
    for device in devices()? {
        if device.uuid == uuid {
            return Ok(device.handle);
        }
    }
    let detail = "NVML lists the card, but CUDA does not";
    let remedy = "Check that the agent may open the card's /dev/nvidia* file.";
    Err(Ending::new(ending::Kind::Setup, detail).with_remedy(remedy))
}
