//! The CUDA driver library: how it is called, and how a card is found in it.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::ffi::{CStr, c_void};

use cudarc::driver::sys;
use fleet_proto::{Ending, ending};

use super::driver_error::explain;

/// Calls the driver, and keeps its answer as a number: a newer driver gives some that the enum lacks.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the library is present, and each caller passes live handles and buffers of the stated size.
        let code = unsafe { sys::$function($($argument),*) } as u32;
        $crate::gpu::driver::outcome(stringify!($function), code)
    }};
}
pub(super) use call;

pub fn outcome(function: &str, code: u32) -> Result<(), Ending> {
    if code == 0 {
        Ok(())
    } else {
        Err(explain(function, code, &error_name(code)))
    }
}

fn error_name(code: u32) -> String {
    type GetName = unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32;
    let mut name = std::ptr::null();
    // SAFETY: this is the signature in cuda.h, with the enum as its number. The name is a static C string.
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
    // SAFETY: loading the driver library runs only its own initialisers, and the symbol is not called.
    unsafe { sys::is_culib_present() && sys::culib().get::<*const c_void>("gpuSimVersion").is_ok() }
}

/// 12040 means CUDA 12.4.
pub fn cuda_version() -> Result<u32, Ending> {
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version))?;
    Ok(version.max(0) as u32)
}

pub fn initialise() -> Result<(), Ending> {
    // SAFETY: it only tries to load the library. Without this check cudarc panics.
    if !unsafe { sys::is_culib_present() } {
        return Err(Ending::new(ending::Kind::Setup, "the CUDA driver library, libcuda.so.1, was not found")
            .with_remedy("Install the driver's compute libraries. In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."));
    }
    call!(cuInit(0))
}

/// Each with its UUID as NVML writes it.
fn devices() -> Result<Vec<(sys::CUdevice, String)>, Ending> {
    let mut count = 0;
    call!(cuDeviceGetCount(&mut count))?;
    let describe = |ordinal| {
        let mut device = 0;
        let mut found = sys::CUuuid { bytes: [0; 16] };
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceGetUuid(&mut found, device))?;
        let hex = found.bytes.map(|byte| format!("{byte:02x}")).concat();
        Ok((
            device,
            format!(
                "GPU-{}",
                [0..8, 8..12, 12..16, 16..20, 20..32]
                    .map(|part| &hex[part])
                    .join("-")
            ),
        ))
    };
    (0..count).map(describe).collect()
}

/// The cards that `CUDA_VISIBLE_DEVICES` leaves. Only CUDA knows which its numbers mean.
pub fn visible_uuids() -> Result<Vec<String>, Ending> {
    const NO_DEVICE: u32 = 100;
    match initialise() {
        Err(error) if error.cuda_error == Some(NO_DEVICE) => Ok(Vec::new()),
        started => Ok(started
            .and_then(|()| devices())?
            .into_iter()
            .map(|it| it.1)
            .collect()),
    }
}

/// CUDA and NVML number cards differently, so only the UUID says which is which.
pub fn find(uuid: &str) -> Result<sys::CUdevice, Ending> {
    devices()?
        .into_iter()
        .find(|it| it.1 == uuid)
        .map(|it| it.0)
        .ok_or_else(|| {
            Ending::new(
                ending::Kind::Setup,
                "NVML lists the card, but CUDA does not",
            )
            .with_remedy("Check that the agent may open the card's /dev/nvidia* file.")
        })
}
