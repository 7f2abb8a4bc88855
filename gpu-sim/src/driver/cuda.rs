//! The functions of `libcuda.so`. A handle is an index plus one, so that null is never valid, but for the default
//! stream.
#![allow(
    unsafe_code,
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the CUDA boundary"
)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, OnceLock};

use super::context::*;
use super::{NODE, Out, Status, export};
use crate::fault::Kind;
use crate::node::{CardSpec, Node};

const NOT_INITIALIZED: u32 = 3;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const SYSTEM_NOT_READY: u32 = 802;
const SYSTEM_DRIVER_MISMATCH: u32 = 803;

struct Visible {
    node: &'static Node,
    card: &'static CardSpec,
    context: OnceLock<Status<Arc<Context>>>,
}

static VISIBLE: OnceLock<Vec<Visible>> = OnceLock::new();

thread_local! {
    static CURRENT: RefCell<Option<Arc<Context>>> = const { RefCell::new(None) };
}

/// CUDA's order is not NVML's. The list in the variable ends at its first entry that names no card.
fn visible(node: &'static Node, variable: Option<&str>) -> Vec<Visible> {
    let all: Vec<_> = node
        .shown()
        .rev()
        .filter(|card| !card.is_partitioned())
        .collect();
    let named = |entry: &str| match entry.parse::<usize>() {
        Ok(ordinal) => all.get(ordinal).copied(),
        Err(_) => all
            .iter()
            .copied()
            .find(|card| entry.starts_with("GPU-") && card.uuid_text().starts_with(entry)),
    };
    let cards = variable.map_or_else(
        || all.clone(),
        |list| list.split(',').map_while(named).collect(),
    );
    cards
        .into_iter()
        .map(|card| Visible {
            node,
            card,
            context: OnceLock::new(),
        })
        .collect()
}

fn device(ordinal: i32) -> Status<&'static Visible> {
    VISIBLE
        .get()
        .ok_or(NOT_INITIALIZED)?
        .get(ordinal as usize)
        .ok_or(INVALID_DEVICE)
}

pub fn retained(handle: usize) -> Status<Arc<Context>> {
    device(index(handle)? as i32)?
        .context
        .get()
        .cloned()
        .ok_or(INVALID_CONTEXT)?
}

pub fn card_at(ordinal: i32) -> Status<&'static CardSpec> {
    Ok(device(ordinal)?.card)
}

pub fn current() -> Status<Arc<Context>> {
    VISIBLE.get().ok_or(NOT_INITIALIZED)?;
    CURRENT.with_borrow(Clone::clone).ok_or(INVALID_CONTEXT)
}

pub fn give<T>(out: Out<'_, T>, value: T) -> Status {
    out.map(|out| out.write(value))
        .map(drop)
        .ok_or(INVALID_VALUE)
}

fn index(handle: usize) -> Status<usize> {
    handle.checked_sub(1).ok_or(INVALID_HANDLE)
}

fn text<'a>(pointer: *const c_char) -> Status<&'a str> {
    // SAFETY: every caller's contract makes a pointer that is not null a C string.
    (!pointer.is_null())
        .then(|| unsafe { CStr::from_ptr(pointer) }.to_str().ok())
        .flatten()
        .ok_or(INVALID_VALUE)
}

fn attribute(card: &CardSpec, attribute: u32) -> Status<u32> {
    Ok(match attribute {
        1 => 1024,
        10 => 32,
        16 => card.model.sm_count,
        17 => card.has(Kind::Desktop {}).into(),
        38 => ((card.model.l2_kib << 10) / card.scale) as u32,
        75 => card.model.target() / 10,
        76 => card.model.target() % 10,
        // Memory pools.
        115 => (card.model.target() >= 60).into(),
        _ => return Err(INVALID_VALUE),
    })
}

fn error_name(error: u32) -> Status<&'static CStr> {
    Ok(match error {
        0 => c"CUDA_SUCCESS",
        INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        NOT_INITIALIZED => c"CUDA_ERROR_NOT_INITIALIZED",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
        INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
        NO_BINARY_FOR_GPU => c"CUDA_ERROR_NO_BINARY_FOR_GPU",
        INVALID_PTX => c"CUDA_ERROR_INVALID_PTX",
        UNSUPPORTED_PTX_VERSION => c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        INVALID_HANDLE => c"CUDA_ERROR_INVALID_HANDLE",
        NOT_FOUND => c"CUDA_ERROR_NOT_FOUND",
        NOT_READY => c"CUDA_ERROR_NOT_READY",
        ILLEGAL_ADDRESS => c"CUDA_ERROR_ILLEGAL_ADDRESS",
        ILLEGAL_INSTRUCTION => c"CUDA_ERROR_ILLEGAL_INSTRUCTION",
        MISALIGNED_ADDRESS => c"CUDA_ERROR_MISALIGNED_ADDRESS",
        LAUNCH_FAILED => c"CUDA_ERROR_LAUNCH_FAILED",
        SYSTEM_DRIVER_MISMATCH => c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        SYSTEM_NOT_READY => c"CUDA_ERROR_SYSTEM_NOT_READY",
        DEVICE_UNAVAILABLE => c"CUDA_ERROR_DEVICE_UNAVAILABLE",
        ECC_UNCORRECTABLE => c"CUDA_ERROR_ECC_UNCORRECTABLE",
        UNKNOWN => c"CUDA_ERROR_UNKNOWN",
        _ => return Err(INVALID_VALUE),
    })
}

/// The one thing that the product knows of the simulator.
#[unsafe(no_mangle)]
extern "C" fn gpuSimVersion() -> u32 {
    1
}

export! {
    fn cuInit(flags: u32) {
        let node = NODE.as_ref().ok_or(NO_DEVICE)?;
        let cards = visible(node, std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref());
        match () {
            () if flags != 0 => Err(INVALID_VALUE),
            () if node.has(Kind::DriverMismatch {}) => Err(SYSTEM_DRIVER_MISMATCH),
            () if node.has(Kind::FabricManagerDown {}) => Err(SYSTEM_NOT_READY),
            () if node.has(Kind::DevicesLost {}) => Err(NO_DEVICE),
            () if cards.is_empty() => Err(NO_DEVICE),
            () => VISIBLE.set(cards).or(Ok(())),
        }
    }

    fn cuGetErrorName(error: u32, name: Out<'_, *const c_char>) {
        give(name, error_name(error)?.as_ptr())
    }

    fn cuDeviceGetCount(count: Out<'_, i32>) {
        give(count, VISIBLE.get().ok_or(NOT_INITIALIZED)?.len() as i32)
    }

    fn cuDeviceGet(handle: Out<'_, i32>, ordinal: i32) {
        device(ordinal).and_then(|_| give(handle, ordinal))
    }

    fn cuDeviceGetUuid(uuid: Out<'_, [u8; 16]>, ordinal: i32) {
        give(uuid, device(ordinal)?.card.uuid)
    }

    fn cuDeviceGetAttribute(value: Out<'_, u32>, which: u32, ordinal: i32) {
        give(value, attribute(device(ordinal)?.card, which)?)
    }

    fn cuDevicePrimaryCtxRetain(handle: Out<'_, usize>, ordinal: i32) {
        let Visible { node, card, context } = device(ordinal)?;
        context.get_or_init(|| Context::create(node, card)).clone()?;
        give(handle, ordinal as usize + 1)
    }

    fn cuCtxSetCurrent(handle: usize) {
        CURRENT.set((handle != 0).then(|| retained(handle)).transpose()?);
        Ok(())
    }

    fn cuMemGetInfo_v2(free: Out<'_, usize>, total: Out<'_, usize>) {
        let bytes = current()?.settled_memory()?.free_and_total();
        give(free, bytes.0).and(give(total, bytes.1))
    }

    fn cuMemAlloc_v2(address: Out<'_, u64>, bytes: usize) {
        give(address, current()?.allocate(bytes)?)
    }

    fn cuDriverGetVersion(version: Out<'_, u32>) {
        give(version, NODE.as_ref().ok_or(NO_DEVICE)?.spec.driver.cuda)
    }

    fn cuStreamCreate(stream: Out<'_, usize>, flags: u32) {
        // Only a stream that keeps no order with the default one is simulated.
        require(flags == 1, INVALID_VALUE)?;
        give(stream, current()?.create_stream()?)
    }

    fn cuModuleLoadData(module: Out<'_, usize>, image: *const c_char) {
        give(module, current()?.load_module(text(image)?)? + 1)
    }

    fn cuModuleGetFunction(function: Out<'_, usize>, module: usize, name: *const c_char) {
        give(function, current()?.function(index(module)?, text(name)?)? + 1)
    }

    fn cuLaunchKernel(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared_bytes: u32, stream: usize, parameters: *const *const u8, extra: usize
    ) {
        if dynamic_shared_bytes != 0 || extra != 0 {
            return Err(INVALID_VALUE);
        }
        let parameter = |index: usize, bytes: usize| {
            let mut word = [0; 8];
            // SAFETY: the caller gives one pointer for each of the kernel's parameters, to a value of its size.
            unsafe {
                let pointer = (!parameters.is_null()).then(|| *parameters.add(index)).filter(|pointer| !pointer.is_null());
                word[..bytes].copy_from_slice(std::slice::from_raw_parts(pointer.ok_or(INVALID_VALUE)?, bytes));
            }
            Ok(u64::from_le_bytes(word))
        };
        current()?.launch(stream, index(function)?, [grid_x, grid_y, grid_z], [block_x, block_y, block_z], parameter)
    }

    fn cuEventCreate(event: Out<'_, usize>, flags: u32) {
        // Only the default and blocking kinds are simulated.
        if flags > 1 { Err(INVALID_VALUE) } else { give(event, current()?.create_event()? + 1) }
    }

    fn cuEventRecord(event: usize, stream: usize) {
        current()?.record(index(event)?, stream)
    }

    fn cuEventSynchronize(event: usize) {
        current()?.wait_for(index(event)?)
    }

    fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: usize, end: usize) {
        let context = current()?;
        give(milliseconds, (1000.0 * (context.time_of(index(end)?)? - context.time_of(index(start)?)?)) as f32)
    }
}
