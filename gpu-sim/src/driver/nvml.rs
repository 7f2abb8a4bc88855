//! The functions of `libnvidia-ml.so.1` that find cards and tell who uses them, and what its other
//! functions share. NVML gives a card's true size, and ignores `CUDA_VISIBLE_DEVICES`.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering};

use nvml_wrapper_sys::bindings::{
    nvmlFieldValue_t, nvmlMemory_t, nvmlPciInfo_t, nvmlProcessInfo_v1_t, nvmlUtilization_t,
};

use super::memory::context_bytes;
use super::{NODE, Out, SUCCESS, Status, export, require, write_out};
use crate::CardState;
use crate::card::CardSpec;
use crate::fault::Kind;
use crate::node::Node;
use crate::profile::{PciAddress, Process};

const UNINITIALIZED: u32 = 1;
/// NVML's error for a null pointer or an unknown handle.
pub const INVALID_ARGUMENT: u32 = 2;
/// NVML's error for a query that the card cannot answer.
pub const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const DRIVER_NOT_LOADED: u32 = 9;
const FUNCTION_NOT_FOUND: u32 = 13;
const GPU_IS_LOST: u32 = 15;
const VERSION_MISMATCH: u32 = 18;
const ARGUMENT_VERSION_MISMATCH: u32 = 25;
const UNKNOWN: u32 = 999;

/// As in a container, the pids that NVML gives are not the ones that the caller knows.
const HOST_PID_OFFSET: u32 = 5_000_000;
/// An X server that only draws, and a compositor that has a CUDA context too.
const DESKTOP: [Process; 2] = [
    Process {
        computes: false,
        draws: true,
        mib: None,
    },
    Process {
        computes: true,
        draws: true,
        mib: None,
    },
];
const DESKTOP_BYTES: u64 = 600 << 20;
const DESKTOP_UTILIZATION_PERCENT: u32 = 4;
/// The made-up pids of the recorded processes and a desktop's, and those of the `busy` fault.
const FIRST_RESIDENT_PID: u32 = 901;
const FIRST_STRANGER_PID: u32 = 4711;
/// NVML gives this for a process's memory where it cannot tell.
const VALUE_NOT_AVAILABLE: u64 = u64::MAX;

static INITIALISED: AtomicBool = AtomicBool::new(false);

fn node() -> Status<&'static Node> {
    require(INITIALISED.load(Ordering::Relaxed), UNINITIALIZED)?;
    NODE.as_ref().ok_or(UNINITIALIZED)
}

/// The card with this handle, which is its index plus one, and its state. As in a real NVML, this
/// fails for a card that is lost, and never returns for one that hangs.
pub fn card(handle: usize) -> Status<(&'static CardSpec, CardState)> {
    let node = node()?;
    let index = handle.wrapping_sub(1);
    let card = node.shown().nth(index).ok_or(INVALID_ARGUMENT)?;
    let state = node.state_of(card).map_err(|_| UNKNOWN)?;
    if card.suffers(Kind::NvmlHang {}, state.temperature_c) {
        super::block_for_ever();
    }
    require(!state.lost, GPU_IS_LOST)?;
    Ok((card, state))
}

/// Like [`card`], for a caller that needs only what is fixed.
pub fn spec_of(handle: usize) -> Status<&'static CardSpec> {
    let (card, _) = card(handle)?;
    Ok(card)
}

/// Like [`card`], for a caller that needs only what changes.
pub fn state_of(handle: usize) -> Status<CardState> {
    let (_, state) = card(handle)?;
    Ok(state)
}

/// Writes the caller's result.
pub fn give<T>(out: Out<'_, T>, value: T) -> Status {
    write_out(out, value, INVALID_ARGUMENT)
}

/// Copies the values into the caller's buffer, which has room for that many.
fn give_all<T: Copy>(to: *mut T, room: u32, values: &[T]) -> Status {
    require(values.len() <= room as usize, INSUFFICIENT_SIZE)?;
    if values.is_empty() {
        return Ok(());
    }
    require(!to.is_null(), INVALID_ARGUMENT)?;
    // SAFETY: the caller's buffer has room for that many.
    unsafe { to.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    Ok(())
}

fn give_text(to: *mut u8, room: u32, text: &str) -> Status {
    give_all(to, room, format!("{text}\0").as_bytes())
}

/// `count` gives the room in the caller's buffer, and takes the number of processes.
fn give_processes(
    count: Option<&mut u32>,
    to: *mut nvmlProcessInfo_v1_t,
    processes: Vec<nvmlProcessInfo_v1_t>,
) -> Status {
    let room = std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, processes.len() as u32);
    give_all(to, room, &processes)
}

/// Refuses a query that the card does not support.
pub fn only_if(supported: bool) -> Status {
    require(supported, NOT_SUPPORTED)
}

/// Refuses a call that the libraries of drivers before that branch lack.
pub fn since(branch: u32) -> Status {
    require(node()?.spec.driver.branch >= branch, FUNCTION_NOT_FOUND)
}

/// Refuses a structure of the type `T` that does not state this version and its own size.
pub fn check_version<T>(stated: u32, version: u32) -> Status {
    let expected = (version << 24) | size_of::<T>() as u32;
    require(stated == expected, ARGUMENT_VERSION_MISMATCH)
}

/// Whether the card has work, from a real process or a made-up one.
pub fn working(card: &CardSpec, state: &CardState) -> bool {
    state.loaded() || !state.strangers(card).is_empty()
}

/// Those of the processes from before any test that are wanted: recorded ones, and a desktop's.
fn residents(card: &CardSpec, is_wanted: fn(&Process) -> bool) -> Vec<nvmlProcessInfo_v1_t> {
    let mut all = card.profile.processes.clone();
    if card.has(Kind::Desktop {}) {
        all.extend(DESKTOP);
    }
    let mut wanted = Vec::new();
    for (pid, process) in (FIRST_RESIDENT_PID..).zip(all) {
        if is_wanted(&process) {
            let usedGpuMemory = process.mib.map_or(VALUE_NOT_AVAILABLE, |mib| mib << 20);
            wanted.push(nvmlProcessInfo_v1_t { pid, usedGpuMemory });
        }
    }
    wanted
}

fn computing_processes(card: &CardSpec, state: &CardState) -> Vec<nvmlProcessInfo_v1_t> {
    let mut processes = residents(card, |process| process.computes);
    let strangers = (FIRST_STRANGER_PID..).take(state.strangers(card).len());
    let clients = state.clients.iter();
    for pid in strangers.chain(clients.map(|client| client.pid + HOST_PID_OFFSET)) {
        let usedGpuMemory = VALUE_NOT_AVAILABLE;
        processes.push(nvmlProcessInfo_v1_t { pid, usedGpuMemory });
    }
    processes
}

/// The card's memory at its true size, and how much of it is in use.
fn memory_info(card: &CardSpec, state: &CardState) -> nvmlMemory_t {
    let total = card.profile.memory_mib << 20;
    let mut used = (card.profile.taken_mib << 20) + state.held_by_strangers(card, total);
    for client in &state.clients {
        used += context_bytes(total) + client.bytes * card.scale;
    }
    if card.has(Kind::Desktop {}) {
        used += DESKTOP_BYTES;
    }
    let used = used.min(total);
    let free = total - used;
    nvmlMemory_t { total, free, used }
}

fn utilization_percent(card: &CardSpec, state: &CardState) -> u32 {
    if working(card, state) {
        100
    } else if card.has(Kind::Desktop {}) {
        DESKTOP_UTILIZATION_PERCENT
    } else {
        card.profile.utilization_percent
    }
}

fn pci_info(address: PciAddress) -> nvmlPciInfo_t {
    const NVIDIA: u32 = 0x10de;
    let PciAddress {
        domain,
        bus,
        device,
    } = address;
    nvmlPciInfo_t {
        busIdLegacy: c_array(&format!("{domain:04X}:{bus:02X}:{device:02X}.0")),
        busId: c_array(&format!("{domain:08X}:{bus:02X}:{device:02X}.0")),
        domain,
        bus,
        device,
        pciDeviceId: NVIDIA,
        pciSubSystemId: 0,
    }
}

fn handle_of_uuid(uuid: &CStr) -> Status<usize> {
    let node = node()?;
    let has_uuid = |card: &CardSpec| card.uuid_text().as_bytes() == uuid.to_bytes();
    let index = node.shown().position(has_uuid).ok_or(NOT_FOUND)?;
    // The search touches every card, so any that is lost or hung spoils it.
    for handle in 1..=node.shown().count() {
        card(handle)?;
    }
    Ok(index + 1)
}

fn fill_field(card: &CardSpec, state: &CardState, field: &mut nvmlFieldValue_t) {
    const UNSIGNED_LONG_LONG: u32 = 3;
    const SIGNED_INT: u32 = 5;
    field.nvmlReturn = NOT_SUPPORTED;
    if let Some(count) = super::health::counter(card, state, field.fieldId, field.scopeId) {
        field.nvmlReturn = SUCCESS;
        field.valueType = UNSIGNED_LONG_LONG;
        field.value.ullVal = count;
    }
    if let Some(degrees) = super::thermal::field(card, state, field.fieldId) {
        field.nvmlReturn = SUCCESS;
        field.valueType = SIGNED_INT;
        field.value.siVal = degrees;
    }
}

/// The text as a C array, padded with zeroes.
fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

export! {
    fn nvmlInit_v2() {
        let node = NODE.as_ref().ok_or(DRIVER_NOT_LOADED)?;
        require(!node.has(Kind::DriverMismatch {}), VERSION_MISMATCH)?;
        require(!node.has(Kind::DevicesLost {}), UNKNOWN)?;
        INITIALISED.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn nvmlShutdown() {
        node()?;
        INITIALISED.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(version: *mut u8, room: u32) {
        give_text(version, room, &node()?.spec.driver.text)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<'_, u32>) {
        give(version, node()?.spec.driver.cuda)
    }

    fn nvmlDeviceGetCount_v2(count: Out<'_, u32>) {
        give(count, node()?.shown().count() as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<'_, usize>) {
        let of_index = index as usize + 1;
        card(of_index)?;
        give(handle, of_index)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: Out<'_, usize>) {
        require(!uuid.is_null(), INVALID_ARGUMENT)?;
        // SAFETY: a pointer that is not null is a C string.
        let uuid = unsafe { CStr::from_ptr(uuid) };
        give(handle, handle_of_uuid(uuid)?)
    }

    fn nvmlDeviceGetName(handle: usize, name: *mut u8, room: u32) {
        give_text(name, room, &spec_of(handle)?.profile.name)
    }

    fn nvmlDeviceGetUUID(handle: usize, uuid: *mut u8, room: u32) {
        give_text(uuid, room, &spec_of(handle)?.uuid_text())
    }

    fn nvmlDeviceGetSerial(handle: usize, serial: *mut u8, room: u32) {
        give_text(serial, room, spec_of(handle)?.profile.serial.as_ref().ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetVbiosVersion(handle: usize, version: *mut u8, room: u32) {
        give_text(version, room, spec_of(handle)?.profile.vbios.as_ref().ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: Out<'_, nvmlPciInfo_t>) {
        give(info, pci_info(spec_of(handle)?.profile.pci))
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: Out<'_, u32>, minor: Out<'_, u32>) {
        let target = spec_of(handle)?.model.target();
        give(major, target / 10)?;
        give(minor, target % 10)
    }

    fn nvmlDeviceGetMemoryInfo(handle: usize, memory: Out<'_, nvmlMemory_t>) {
        let (card, state) = card(handle)?;
        give(memory, memory_info(card, &state))
    }

    fn nvmlDeviceGetComputeRunningProcesses(
        handle: usize,
        count: Option<&mut u32>,
        to: *mut nvmlProcessInfo_v1_t,
    ) {
        let (card, state) = card(handle)?;
        give_processes(count, to, computing_processes(card, &state))
    }

    fn nvmlDeviceGetGraphicsRunningProcesses(
        handle: usize,
        count: Option<&mut u32>,
        to: *mut nvmlProcessInfo_v1_t,
    ) {
        give_processes(count, to, residents(spec_of(handle)?, |process| process.draws))
    }

    fn nvmlDeviceGetDisplayActive(handle: usize, active: Out<'_, u32>) {
        let card = spec_of(handle)?;
        give(active, (card.profile.display_active || card.has(Kind::Desktop {})).into())
    }

    fn nvmlDeviceGetUtilizationRates(handle: usize, rates: Out<'_, nvmlUtilization_t>) {
        let (card, state) = card(handle)?;
        let percent = utilization_percent(card, &state);
        give(rates, nvmlUtilization_t { gpu: percent, memory: percent })
    }

    fn nvmlDeviceGetMigMode(handle: usize, current: Out<'_, u32>, pending: Out<'_, u32>) {
        let card = spec_of(handle)?;
        only_if(card.profile.mig.is_some())?;
        let on = card.is_partitioned().into();
        give(current, on)?;
        give(pending, on)
    }

    fn nvmlDeviceGetC2cModeInfoV(handle: usize, enabled: Out<'_, u32>) {
        since(535)?;
        give(enabled, spec_of(handle)?.profile.c2c.ok_or(NOT_SUPPORTED)?.into())
    }

    fn nvmlDeviceGetMemoryBusWidth(handle: usize, bits: Out<'_, u32>) {
        since(510)?;
        let card = spec_of(handle)?;
        // The width that gives the rated speed, at two transfers in each clock.
        give(bits, (card.model.peak_gb_s * 1000 * 8).div_ceil(2 * card.profile.max_memory_mhz))
    }

    fn nvmlDeviceGetFieldValues(handle: usize, count: i32, fields: *mut nvmlFieldValue_t) {
        let (card, state) = card(handle)?;
        require(count > 0 && !fields.is_null(), INVALID_ARGUMENT)?;
        // SAFETY: the caller gives that many initialised fields.
        let fields = unsafe { std::slice::from_raw_parts_mut(fields, count as usize) };
        for field in fields {
            fill_field(card, &state, field);
        }
        Ok(())
    }
}
