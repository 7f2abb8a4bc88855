//! The functions of `libnvidia-ml.so.1`. It gives a card's true size, and ignores `CUDA_VISIBLE_DEVICES`.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering};

use nvml_wrapper_sys::bindings::{
    nvmlFieldValue_t, nvmlMemory_t, nvmlPciInfo_t, nvmlProcessInfo_v1_t, nvmlUtilization_t,
};

use super::{NODE, Out, Status, export};
use crate::CardState;
use crate::fault::Kind;
use crate::node::{CardSpec, Node};
use crate::profile::{PciAddress, Process};

const UNINITIALIZED: u32 = 1;
pub const INVALID_ARGUMENT: u32 = 2;
pub const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const DRIVER_NOT_LOADED: u32 = 9;
const FUNCTION_NOT_FOUND: u32 = 13;
const GPU_IS_LOST: u32 = 15;
const VERSION_MISMATCH: u32 = 18;
pub const ARGUMENT_VERSION_MISMATCH: u32 = 25;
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
const FIRST_RESIDENT_PID: u32 = 901;

static INITIALISED: AtomicBool = AtomicBool::new(false);

fn node() -> Status<&'static Node> {
    NODE.as_ref()
        .filter(|_| INITIALISED.load(Ordering::Relaxed))
        .ok_or(UNINITIALIZED)
}

pub fn card(handle: usize) -> Status<(&'static CardSpec, CardState)> {
    let node = node()?;
    let card = node
        .shown()
        .nth(handle.wrapping_sub(1))
        .ok_or(INVALID_ARGUMENT)?;
    let state = node.update(card, |_| {}).map_err(|_| UNKNOWN)?;
    if card
        .acting(state.temperature_c)
        .any(|fault| fault == Kind::NvmlHang {})
    {
        super::block_for_ever();
    }
    if state.lost {
        Err(GPU_IS_LOST)
    } else {
        Ok((card, state))
    }
}

pub fn give<T>(out: Out<'_, T>, value: T) -> Status {
    out.map(|out| out.write(value))
        .map(drop)
        .ok_or(INVALID_ARGUMENT)
}

fn give_all<T: Copy>(to: *mut T, room: u32, values: &[T]) -> Status {
    if values.len() > room as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    if to.is_null() {
        return if values.is_empty() {
            Ok(())
        } else {
            Err(INVALID_ARGUMENT)
        };
    }
    // SAFETY: the caller's buffer has room for that many.
    unsafe { to.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    Ok(())
}

fn give_text(to: *mut u8, room: u32, text: &str) -> Status {
    give_all(to, room, format!("{text}\0").as_bytes())
}

fn give_processes(
    count: Option<&mut u32>,
    to: *mut nvmlProcessInfo_v1_t,
    processes: Vec<nvmlProcessInfo_v1_t>,
) -> Status {
    let room = std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, processes.len() as u32);
    give_all(to, room, &processes)
}

pub fn only_if(supported: bool) -> Status {
    if supported {
        Ok(())
    } else {
        Err(NOT_SUPPORTED)
    }
}

/// For a call that the libraries of older drivers lack.
pub fn since(branch: u32) -> Status {
    if node()?.spec.driver.branch >= branch {
        Ok(())
    } else {
        Err(FUNCTION_NOT_FOUND)
    }
}

/// Those that were there before any test: the recorded ones, and a desktop's.
fn residents(
    card: &CardSpec,
    wanted: impl Fn(Process) -> bool,
) -> impl Iterator<Item = nvmlProcessInfo_v1_t> {
    let desktop = DESKTOP.into_iter().filter(|_| card.has(Kind::Desktop {}));
    let all = (FIRST_RESIDENT_PID..).zip(card.profile.processes.iter().copied().chain(desktop));
    all.filter(move |(_, process)| wanted(*process))
        .map(|(pid, process)| nvmlProcessInfo_v1_t {
            pid,
            usedGpuMemory: process.mib.map_or(!0, |mib| mib << 20),
        })
}

pub fn working(card: &CardSpec, state: &CardState) -> bool {
    state.loaded() || !state.strangers(card).is_empty()
}

fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

export! {
    fn nvmlInit_v2() {
        match NODE.as_ref().ok_or(DRIVER_NOT_LOADED)? {
            node if node.has(Kind::DriverMismatch {}) => return Err(VERSION_MISMATCH),
            node if node.has(Kind::DevicesLost {}) => return Err(UNKNOWN),
            _ => {}
        }
        INITIALISED.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn nvmlShutdown() {
        node().map(|_| INITIALISED.store(false, Ordering::Relaxed))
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
        card(index as usize + 1).and_then(|_| give(handle, index as usize + 1))
    }

    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: Out<'_, usize>) {
        // SAFETY: a pointer that is not null is a C string.
        let uuid = (!uuid.is_null()).then(|| unsafe { CStr::from_ptr(uuid) }).ok_or(INVALID_ARGUMENT)?;
        let index = node()?.shown().position(|card| card.uuid_text().as_bytes() == uuid.to_bytes()).ok_or(NOT_FOUND)?;
        // The search touches every card, so any that is lost or hung spoils it.
        (1..=node()?.shown().count()).try_for_each(|handle| card(handle).map(drop))?;
        give(handle, index + 1)
    }

    fn nvmlDeviceGetName(handle: usize, name: *mut u8, room: u32) {
        give_text(name, room, &card(handle)?.0.profile.name)
    }

    fn nvmlDeviceGetUUID(handle: usize, uuid: *mut u8, room: u32) {
        give_text(uuid, room, &card(handle)?.0.uuid_text())
    }

    fn nvmlDeviceGetSerial(handle: usize, serial: *mut u8, room: u32) {
        give_text(serial, room, card(handle)?.0.profile.serial.as_ref().ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetVbiosVersion(handle: usize, version: *mut u8, room: u32) {
        give_text(version, room, card(handle)?.0.profile.vbios.as_ref().ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: Out<'_, nvmlPciInfo_t>) {
        let PciAddress { domain, bus, device } = card(handle)?.0.profile.pci;
        let busIdLegacy = c_array(&format!("{domain:04X}:{bus:02X}:{device:02X}.0"));
        let busId = c_array(&format!("{domain:08X}:{bus:02X}:{device:02X}.0"));
        give(info, nvmlPciInfo_t { busIdLegacy, domain, bus, device, pciDeviceId: 0x10de, pciSubSystemId: 0, busId })
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: Out<'_, u32>, minor: Out<'_, u32>) {
        let target = card(handle)?.0.model.target();
        give(major, target / 10).and(give(minor, target % 10))
    }

    fn nvmlDeviceGetMemoryInfo(handle: usize, memory: Out<'_, nvmlMemory_t>) {
        let (card, state) = card(handle)?;
        let total = card.profile.memory_mib << 20;
        let clients: u64 = state.clients.iter().map(|client| total / 50 + client.1 * card.scale).sum();
        let strangers = (state.strangers(card).iter().sum::<f64>() * total as f64) as u64;
        let desktop = if card.has(Kind::Desktop {}) { DESKTOP_BYTES } else { 0 };
        let used = ((card.profile.taken_mib << 20) + clients + strangers + desktop).min(total);
        give(memory, nvmlMemory_t { total, free: total - used, used })
    }

    fn nvmlDeviceGetComputeRunningProcesses(handle: usize, count: Option<&mut u32>, to: *mut nvmlProcessInfo_v1_t) {
        let (card, state) = card(handle)?;
        let clients = state.clients.iter().map(|client| client.0 + HOST_PID_OFFSET);
        let strangers = (4711..).take(state.strangers(card).len());
        let others = strangers.chain(clients).map(|pid| nvmlProcessInfo_v1_t { pid, usedGpuMemory: !0 });
        give_processes(count, to, residents(card, |process| process.computes).chain(others).collect())
    }

    fn nvmlDeviceGetGraphicsRunningProcesses(handle: usize, count: Option<&mut u32>, to: *mut nvmlProcessInfo_v1_t) {
        give_processes(count, to, residents(card(handle)?.0, |process| process.draws).collect())
    }

    fn nvmlDeviceGetDisplayActive(handle: usize, active: Out<'_, u32>) {
        let (card, _) = card(handle)?;
        give(active, (card.profile.display_active || card.has(Kind::Desktop {})).into())
    }

    fn nvmlDeviceGetUtilizationRates(handle: usize, rates: Out<'_, nvmlUtilization_t>) {
        let (card, state) = card(handle)?;
        let percent = if working(card, &state) { 100 } else if card.has(Kind::Desktop {}) { 4 } else { card.profile.utilization_percent };
        give(rates, nvmlUtilization_t { gpu: percent, memory: percent })
    }

    fn nvmlDeviceGetMigMode(handle: usize, current: Out<'_, u32>, pending: Out<'_, u32>) {
        let (card, _) = card(handle)?;
        only_if(card.profile.mig.is_some())?;
        let on = card.is_partitioned().into();
        give(current, on).and(give(pending, on))
    }

    fn nvmlDeviceGetC2cModeInfoV(handle: usize, enabled: Out<'_, u32>) {
        since(535)?;
        give(enabled, card(handle)?.0.profile.c2c.ok_or(NOT_SUPPORTED)?.into())
    }

    fn nvmlDeviceGetMemoryBusWidth(handle: usize, bits: Out<'_, u32>) {
        since(510)?;
        let (card, _) = card(handle)?;
        // Two transfers a clock.
        give(bits, (card.model.peak_gb_s * 1000 * 8).div_ceil(2 * card.profile.max_memory_mhz))
    }

    fn nvmlDeviceGetFieldValues(handle: usize, count: i32, fields: *mut nvmlFieldValue_t) {
        const UNSIGNED_LONG_LONG: u32 = 3;
        const SIGNED_INT: u32 = 5;
        let (card, state) = card(handle)?;
        // SAFETY: the caller gives that many initialised fields.
        let fields = (count > 0 && !fields.is_null()).then(|| unsafe { std::slice::from_raw_parts_mut(fields, count as usize) });
        for field in fields.ok_or(INVALID_ARGUMENT)? {
            field.nvmlReturn = NOT_SUPPORTED;
            if let Some(count) = super::health::counter(card, &state, field.fieldId, field.scopeId) {
                field.nvmlReturn = 0;
                field.valueType = UNSIGNED_LONG_LONG;
                field.value.ullVal = count;
            }
            if let Some(degrees) = super::thermal::field(card, &state, field.fieldId) {
                field.nvmlReturn = 0;
                field.valueType = SIGNED_INT;
                field.value.siVal = degrees;
            }
        }
        Ok(())
    }
}
