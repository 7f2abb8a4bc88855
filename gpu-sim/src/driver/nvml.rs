//! The functions of `libnvidia-ml.so.1`. It gives a card's true size, and ignores `CUDA_VISIBLE_DEVICES`.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering};

use nvml_wrapper_sys::bindings::{
    nvmlFieldValue_t, nvmlMarginTemperature_t, nvmlMemory_t, nvmlPciInfo_t, nvmlProcessInfo_v1_t,
    nvmlUtilization_t,
};

use super::{NODE, Out, Status, export};
use crate::CardState;
use crate::fault::Kind;
use crate::node::{CardSpec, Node, TARGET_SPEED};

const UNINITIALIZED: u32 = 1;
pub const INVALID_ARGUMENT: u32 = 2;
pub const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const DRIVER_NOT_LOADED: u32 = 9;
const GPU_IS_LOST: u32 = 15;
const VERSION_MISMATCH: u32 = 18;
pub const ARGUMENT_VERSION_MISMATCH: u32 = 25;
const UNKNOWN: u32 = 999;

/// As in a container, the pids that NVML gives are not the ones that the caller knows.
const HOST_PID_OFFSET: u32 = 5_000_000;
/// An X server that only draws, and a compositor that has a CUDA context too.
const DESKTOP_PIDS: [u32; 2] = [901, 902];
const DESKTOP_BYTES: u64 = 300 << 20;
/// The operating maximum lies this far below the slowdown temperature.
const MAXIMUM_BELOW_SLOWDOWN: u32 = 2;

static INITIALISED: AtomicBool = AtomicBool::new(false);

fn node() -> Status<&'static Node> {
    NODE.as_ref().filter(|_| INITIALISED.load(Ordering::Relaxed)).ok_or(UNINITIALIZED)
}

pub fn card(handle: usize) -> Status<(&'static CardSpec, CardState)> {
    let node = node()?;
    let card = node.shown().nth(handle.wrapping_sub(1)).ok_or(INVALID_ARGUMENT)?;
    let state = node.update(card, |_| {}).map_err(|_| UNKNOWN)?;
    if card.acting(state.temperature_c).any(|fault| fault == Kind::NvmlHang {}) {
        super::block_for_ever();
    }
    if state.lost { Err(GPU_IS_LOST) } else { Ok((card, state)) }
}

pub fn give<T>(out: Out<'_, T>, value: T) -> Status {
    out.map(|out| out.write(value)).map(drop).ok_or(INVALID_ARGUMENT)
}

fn give_all<T: Copy>(to: *mut T, room: u32, values: &[T]) -> Status {
    if values.len() > room as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    if to.is_null() {
        return if values.is_empty() { Ok(()) } else { Err(INVALID_ARGUMENT) };
    }
    // SAFETY: the caller's buffer has room for that many.
    unsafe { to.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    Ok(())
}

fn give_text(to: *mut u8, room: u32, text: &str) -> Status {
    give_all(to, room, format!("{text}\0").as_bytes())
}

fn give_pids(count: Option<&mut u32>, to: *mut nvmlProcessInfo_v1_t, pids: Vec<u32>) -> Status {
    let room = std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, pids.len() as u32);
    give_all(
        to,
        room,
        &pids.into_iter().map(|pid| nvmlProcessInfo_v1_t { pid, usedGpuMemory: !0 }).collect::<Vec<_>>(),
    )
}

pub fn only_if(supported: bool) -> Status {
    if supported { Ok(()) } else { Err(NOT_SUPPORTED) }
}

fn desktop_pids(card: &CardSpec) -> &'static [u32] {
    if card.has(Kind::Desktop {}) { &DESKTOP_PIDS } else { &[] }
}

fn working(card: &CardSpec, state: &CardState) -> bool {
    state.loaded() || !state.strangers(card).is_empty()
}

fn maximum_c(card: &CardSpec) -> u32 {
    card.model.slowdown_c() - MAXIMUM_BELOW_SLOWDOWN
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
        give_text(name, room, card(handle)?.0.model.name())
    }

    fn nvmlDeviceGetUUID(handle: usize, uuid: *mut u8, room: u32) {
        give_text(uuid, room, &card(handle)?.0.uuid_text())
    }

    fn nvmlDeviceGetSerial(handle: usize, serial: *mut u8, room: u32) {
        let (card, _) = card(handle)?;
        only_if(!card.model.is_consumer())?;
        give_text(serial, room, &format!("132{:010}", card.seed() % 10_000_000_000))
    }

    fn nvmlDeviceGetVbiosVersion(handle: usize, version: *mut u8, room: u32) {
        give_text(version, room, &format!("{}.00.00.00.01", card(handle)?.0.model.target()))
    }

    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: Out<'_, nvmlPciInfo_t>) {
        let bus = card(handle)?.0.pci_bus();
        let (busIdLegacy, busId) = (c_array(&format!("0000:{bus:02X}:00.0")), c_array(&format!("00000000:{bus:02X}:00.0")));
        give(info, nvmlPciInfo_t { busIdLegacy, domain: 0, bus, device: 0, pciDeviceId: 0x10de, pciSubSystemId: 0, busId })
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: Out<'_, u32>, minor: Out<'_, u32>) {
        let target = card(handle)?.0.model.target();
        give(major, target / 10).and(give(minor, target % 10))
    }

    fn nvmlDeviceGetMemoryInfo(handle: usize, memory: Out<'_, nvmlMemory_t>) {
        let (card, state) = card(handle)?;
        let total = card.model.memory_mib << 20;
        let clients: u64 = state.clients.iter().map(|client| total / 50 + client.1 * card.scale).sum();
        let strangers = (state.strangers(card).iter().sum::<f64>() * total as f64) as u64;
        let used = (clients + strangers + desktop_pids(card).len() as u64 * DESKTOP_BYTES).min(total);
        give(memory, nvmlMemory_t { total, free: total - used, used })
    }

    fn nvmlDeviceGetComputeRunningProcesses(handle: usize, count: Option<&mut u32>, to: *mut nvmlProcessInfo_v1_t) {
        let (card, state) = card(handle)?;
        let clients = state.clients.iter().map(|client| client.0 + HOST_PID_OFFSET);
        let strangers = (4711..).take(state.strangers(card).len());
        give_pids(count, to, strangers.chain(desktop_pids(card).last().copied()).chain(clients).collect())
    }

    fn nvmlDeviceGetGraphicsRunningProcesses(handle: usize, count: Option<&mut u32>, to: *mut nvmlProcessInfo_v1_t) {
        give_pids(count, to, desktop_pids(card(handle)?.0).to_vec())
    }

    fn nvmlDeviceGetDisplayActive(handle: usize, active: Out<'_, u32>) {
        give(active, card(handle)?.0.has(Kind::Desktop {}).into())
    }

    fn nvmlDeviceGetUtilizationRates(handle: usize, rates: Out<'_, nvmlUtilization_t>) {
        let (card, state) = card(handle)?;
        let percent = if working(card, &state) { 100 } else { 2 * desktop_pids(card).len() as u32 };
        give(rates, nvmlUtilization_t { gpu: percent, memory: percent })
    }

    fn nvmlDeviceGetMigMode(handle: usize, current: Out<'_, u32>, pending: Out<'_, u32>) {
        only_if([80, 90, 100].contains(&card(handle)?.0.model.target()))?;
        let on = card(handle)?.0.has(Kind::Mig {}).into();
        give(current, on).and(give(pending, on))
    }

    fn nvmlDeviceGetTemperature(handle: usize, sensor: u32, celsius: Out<'_, u32>) {
        if sensor == 0 { give(celsius, card(handle)?.1.temperature_c.round() as u32) } else { Err(INVALID_ARGUMENT) }
    }

    fn nvmlDeviceGetTemperatureThreshold(handle: usize, which: u32, celsius: Out<'_, u32>) {
        let (card, _) = card(handle)?;
        only_if(!card.model.uses_t_limit())?;
        give(celsius, *[card.model.shutdown_c(), card.model.slowdown_c()].get(which as usize).ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetMarginTemperature(handle: usize, margin: Option<&mut nvmlMarginTemperature_t>) {
        let ((card, state), margin) = (card(handle)?, margin.ok_or(INVALID_ARGUMENT)?);
        only_if(card.model.uses_t_limit())?;
        if margin.version != (1 << 24 | size_of::<nvmlMarginTemperature_t>() as u32) {
            return Err(ARGUMENT_VERSION_MISMATCH);
        }
        margin.marginTemperature = maximum_c(card) as i32 - state.temperature_c.round() as i32;
        Ok(())
    }

    fn nvmlDeviceGetFieldValues(handle: usize, count: i32, fields: *mut nvmlFieldValue_t) {
        const UNSIGNED_LONG_LONG: u32 = 3;
        const SIGNED_INT: u32 = 5;
        let (card, state) = card(handle)?;
        // SAFETY: the caller gives that many initialised fields.
        let fields = (count > 0 && !fields.is_null()).then(|| unsafe { std::slice::from_raw_parts_mut(fields, count as usize) });
        for field in fields.ok_or(INVALID_ARGUMENT)? {
            let limit = match field.fieldId {
                193 => Some(card.model.shutdown_c()),
                194 => Some(card.model.slowdown_c()),
                _ => None,
            };
            field.nvmlReturn = NOT_SUPPORTED;
            if let Some(count) = super::health::counter(card, &state, field.fieldId) {
                (field.nvmlReturn, field.valueType, field.value.ullVal) = (0, UNSIGNED_LONG_LONG, count);
            }
            if let Some(limit) = limit.filter(|_| card.model.uses_t_limit()) {
                (field.nvmlReturn, field.valueType, field.value.siVal) = (0, SIGNED_INT, maximum_c(card) as i32 - limit as i32);
            }
        }
        Ok(())
    }

    fn nvmlDeviceGetEnforcedPowerLimit(handle: usize, milliwatts: Out<'_, u32>) {
        give(milliwatts, 1000 * card(handle)?.0.power_limit_w())
    }

    fn nvmlDeviceGetPowerUsage(handle: usize, milliwatts: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        // Maxwell laptop parts have no power sensor.
        only_if(card.model.target() > 50)?;
        let per_mille = if !working(card, &state) { 60 } else if state.throttled(card) { 600 } else { 970 };
        give(milliwatts, per_mille * card.power_limit_w())
    }

    fn nvmlDeviceGetClockInfo(handle: usize, clock: u32, megahertz: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        let core = if !working(card, &state) { 210 } else if state.throttled(card) { 750 } else if state.at_target(card) { (1500.0 * TARGET_SPEED) as u32 } else { 1500 };
        give(megahertz, *[core, core, 5000].get(clock as usize).ok_or(INVALID_ARGUMENT)?)
    }

    fn nvmlDeviceGetFanSpeed_v2(handle: usize, fan: u32, percent: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        only_if(card.model.is_consumer() && fan == 0)?;
        give(percent, (state.temperature_c as u32).saturating_sub(10))
    }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(handle: usize, reasons: Out<'_, u64>) {
        let (card, state) = card(handle)?;
        let (idle, power_cap, slowed_by_heat) = (0x1, 0x4, 0x68);
        let own = if state.throttled(card) { slowed_by_heat } else if working(card, &state) { power_cap } else { idle };
        give(reasons, own | if state.braked() { 0x88 } else { 0 } | if state.at_target(card) { 0x20 } else { 0 })
    }
}
