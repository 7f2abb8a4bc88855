//! The functions of `libcuda.so`, but for its copies. A handle is an index plus one, so that null
//! is never valid. Streams are the exception: null is the default stream.
#![allow(
    unsafe_code,
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the CUDA boundary"
)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, OnceLock};

use super::context::{Context, MAX_THREADS};
use super::cuda_error::{self, *};
use super::{NODE, Out, Status, export, require, write_out};
use crate::card::CardSpec;
use crate::fault::Kind;
use crate::node::Node;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;

/// A card that this process can use.
struct Visible {
    node: &'static Node,
    card: &'static CardSpec,
    /// Its primary context, from the first time that it is retained.
    context: OnceLock<Status<Arc<Context>>>,
}

/// The cards in CUDA's order, once `cuInit` has succeeded.
static VISIBLE: OnceLock<Vec<Visible>> = OnceLock::new();

thread_local! {
    static CURRENT: RefCell<Option<Arc<Context>>> = const { RefCell::new(None) };
}

/// The cards that CUDA shows, given the value of `CUDA_VISIBLE_DEVICES`. Their order is the reverse
/// of NVML's, and the variable's list ends at its first entry that names no card.
fn visible_cards<'a>(node: &'a Node, variable: Option<&str>) -> Vec<&'a CardSpec> {
    let whole_cards = node.shown().filter(|card| !card.is_partitioned());
    let all: Vec<_> = whole_cards.rev().collect();
    let Some(list) = variable else {
        return all;
    };
    let card_named = |entry: &str| {
        if let Ok(ordinal) = entry.parse::<usize>() {
            return all.get(ordinal).copied();
        }
        // The start of a UUID is enough.
        let mut cards = all.iter().copied();
        cards.find(|card| entry.starts_with("GPU-") && card.uuid_text().starts_with(entry))
    };
    list.split(',').map_while(card_named).collect()
}

fn initialise(flags: u32) -> Status {
    let node = NODE.as_ref().ok_or(NO_DEVICE)?;
    require(flags == 0, INVALID_VALUE)?;
    require(!node.has(Kind::DriverMismatch {}), SYSTEM_DRIVER_MISMATCH)?;
    require(!node.has(Kind::FabricManagerDown {}), SYSTEM_NOT_READY)?;
    require(!node.has(Kind::DevicesLost {}), NO_DEVICE)?;
    let variable = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let cards = visible_cards(node, variable.as_deref());
    require(!cards.is_empty(), NO_DEVICE)?;

    let with_no_context = |card| Visible {
        node,
        card,
        context: OnceLock::new(),
    };
    VISIBLE.get_or_init(|| cards.into_iter().map(with_no_context).collect());
    Ok(())
}

fn device(ordinal: i32) -> Status<&'static Visible> {
    let visible = VISIBLE.get().ok_or(NOT_INITIALIZED)?;
    visible.get(ordinal as usize).ok_or(INVALID_DEVICE)
}

/// The context with this handle.
pub fn retained(handle: usize) -> Status<Arc<Context>> {
    let device = device(index(handle)? as i32)?;
    device.context.get().ok_or(INVALID_CONTEXT)?.clone()
}

/// The card with this number in CUDA's order.
pub fn card_at(ordinal: i32) -> Status<&'static CardSpec> {
    Ok(device(ordinal)?.card)
}

/// The calling thread's context.
pub fn current() -> Status<Arc<Context>> {
    require(VISIBLE.get().is_some(), NOT_INITIALIZED)?;
    CURRENT.with_borrow(Clone::clone).ok_or(INVALID_CONTEXT)
}

/// Writes the caller's result.
pub fn give<T>(out: Out<'_, T>, value: T) -> Status {
    write_out(out, value, INVALID_VALUE)
}

fn index(handle: usize) -> Status<usize> {
    handle.checked_sub(1).ok_or(INVALID_HANDLE)
}

fn text<'a>(pointer: *const c_char) -> Status<&'a str> {
    require(!pointer.is_null(), INVALID_VALUE)?;
    // SAFETY: every caller's contract makes a pointer that is not null a C string.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_str().map_err(|_| INVALID_VALUE)
}

/// Reads the parameter with this index and size from the list that a launch was given.
fn read_parameter(parameters: *const *const u8, index: usize, bytes: usize) -> Status<u64> {
    require(!parameters.is_null(), INVALID_VALUE)?;
    // SAFETY: the caller gives one pointer for each of the kernel's parameters.
    let pointer = unsafe { *parameters.add(index) };
    require(!pointer.is_null(), INVALID_VALUE)?;
    // SAFETY: each points to a value of its parameter's size.
    let value = unsafe { std::slice::from_raw_parts(pointer, bytes) };
    let mut word = [0; 8];
    word[..bytes].copy_from_slice(value);
    Ok(u64::from_le_bytes(word))
}

fn attribute(card: &CardSpec, attribute: u32) -> Status<u32> {
    const MAX_THREADS_PER_BLOCK: u32 = 1;
    const WARP_SIZE: u32 = 10;
    const MULTIPROCESSOR_COUNT: u32 = 16;
    const KERNEL_EXEC_TIMEOUT: u32 = 17;
    const L2_CACHE_SIZE: u32 = 38;
    const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
    const COMPUTE_CAPABILITY_MINOR: u32 = 76;
    const MEMORY_POOLS_SUPPORTED: u32 = 115;
    Ok(match attribute {
        MAX_THREADS_PER_BLOCK => MAX_THREADS,
        WARP_SIZE => 32,
        MULTIPROCESSOR_COUNT => card.model.sm_count,
        KERNEL_EXEC_TIMEOUT => card.has(Kind::Desktop {}).into(),
        L2_CACHE_SIZE => ((card.model.l2_kib << 10) / card.scale) as u32,
        COMPUTE_CAPABILITY_MAJOR => card.model.target() / 10,
        COMPUTE_CAPABILITY_MINOR => card.model.target() % 10,
        MEMORY_POOLS_SUPPORTED => (card.model.target() >= 60).into(),
        _ => return Err(INVALID_VALUE),
    })
}

/// By this symbol the product knows that it runs on the simulator. It knows nothing else of it.
#[unsafe(no_mangle)]
extern "C" fn gpuSimVersion() -> u32 {
    1
}

export! {
    fn cuInit(flags: u32) {
        initialise(flags)
    }

    fn cuGetErrorName(error: u32, name: Out<'_, *const c_char>) {
        give(name, cuda_error::name(error).ok_or(INVALID_VALUE)?.as_ptr())
    }

    fn cuDeviceGetCount(count: Out<'_, i32>) {
        give(count, VISIBLE.get().ok_or(NOT_INITIALIZED)?.len() as i32)
    }

    fn cuDeviceGet(handle: Out<'_, i32>, ordinal: i32) {
        device(ordinal)?;
        give(handle, ordinal)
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
        let context = if handle == 0 { None } else { Some(retained(handle)?) };
        CURRENT.set(context);
        Ok(())
    }

    fn cuMemGetInfo_v2(free: Out<'_, usize>, total: Out<'_, usize>) {
        let context = current()?;
        let memory = context.settled_memory()?;
        give(free, memory.free_bytes())?;
        give(total, memory.total_bytes())
    }

    fn cuMemAlloc_v2(address: Out<'_, u64>, bytes: usize) {
        give(address, current()?.allocate(bytes)?)
    }

    fn cuDriverGetVersion(version: Out<'_, u32>) {
        give(version, NODE.as_ref().ok_or(NO_DEVICE)?.spec.driver.cuda)
    }

    fn cuStreamCreate(stream: Out<'_, usize>, flags: u32) {
        // Only a stream that keeps no order with the default one is simulated.
        require(flags == STREAM_NON_BLOCKING, INVALID_VALUE)?;
        give(stream, current()?.create_stream()?)
    }

    fn cuModuleLoadData(module: Out<'_, usize>, image: *const c_char) {
        give(module, current()?.load_module(text(image)?)? + 1)
    }

    fn cuModuleGetFunction(function: Out<'_, usize>, module: usize, name: *const c_char) {
        give(function, current()?.function(index(module)?, text(name)?)? + 1)
    }

    fn cuLaunchKernel(
        function: usize,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared_bytes: u32,
        stream: usize,
        parameters: *const *const u8,
        extra: usize,
    ) {
        require(dynamic_shared_bytes == 0 && extra == 0, INVALID_VALUE)?;
        let grid = [grid_x, grid_y, grid_z];
        let block = [block_x, block_y, block_z];
        let parameter = |index, bytes| read_parameter(parameters, index, bytes);
        current()?.launch(stream, index(function)?, grid, block, parameter)
    }

    fn cuEventCreate(event: Out<'_, usize>, flags: u32) {
        // Only the default and blocking kinds are simulated.
        require(flags <= EVENT_BLOCKING_SYNC, INVALID_VALUE)?;
        give(event, current()?.create_event()? + 1)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        current()?.record(index(event)?, stream)
    }

    fn cuEventSynchronize(event: usize) {
        current()?.wait_for(index(event)?)
    }

    fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: usize, end: usize) {
        let context = current()?;
        let end_s = context.time_of(index(end)?)?;
        let start_s = context.time_of(index(start)?)?;
        give(milliseconds, (1000.0 * (end_s - start_s)) as f32)
    }
}
