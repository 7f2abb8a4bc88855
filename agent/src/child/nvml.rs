//! What NVML says of a card. A query that the card lacks gives nothing, never zero.
#![allow(unsafe_code, reason = "the NVML boundary")]

use fleet_proto::ending::Kind;
use fleet_proto::{Driver, Ending, Gpu, Holders, Reading, Usage};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{Clock, ComputeMode, TemperatureSensor, TemperatureThreshold};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::{self as raw, field_id};

/// Anything else is an offset or a placeholder, not a limit in degrees.
const PLAUSIBLE_LIMITS_C: std::ops::RangeInclusive<i32> = 60..=130;
const MAX_PROCESSES: usize = 1024;
/// A process that computes and draws, and holds more than this, is a job and no part of a desktop.
const LARGEST_DESKTOP_PROCESS: u64 = 1 << 30;
const MEMORY_NOT_KNOWN: u64 = !0;

type ListProcesses = unsafe extern "C" fn(raw::nvmlDevice_t, *mut u32, *mut raw::nvmlProcessInfo_v1_t) -> u32;

pub fn unusable_driver(error: &NvmlError) -> Driver {
    let (problem, remedy) = match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => (
            "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)".into(),
            "Install the NVIDIA driver. In a container, pass the GPUs in and set NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
        ),
        NvmlError::DriverNotLoaded => (
            "the NVIDIA kernel module is not loaded".into(),
            "Load it with `modprobe nvidia`; dmesg says why if that fails.",
        ),
        NvmlError::LibRmVersionMismatch => (
            "the driver's libraries and its kernel module differ in version".into(),
            "Reboot the node, which finishes the driver upgrade.",
        ),
        NvmlError::Unknown | NvmlError::NoPermission => (
            format!("NVML may not open the cards ({error})"),
            "In a container, restart it: a reload of systemd can take its devices away. Elsewhere, check /dev/nvidia*.",
        ),
        other => {
            (format!("NVML does not start: {other}"), "Check that `nvidia-smi` works where the agent runs.")
        }
    };
    let absent = matches!(error, NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound);
    Driver { problem, remedy: remedy.into(), absent, ..Driver::default() }
}

pub fn ending(error: &NvmlError) -> Ending {
    match error {
        NvmlError::GpuLost => Ending::new(Kind::CardLost, "NVML says that the card has fallen off the bus"),
        other => Ending::new(Kind::NoTelemetry, format!("NVML cannot read the card: {other}")),
    }
}

pub fn describe(device: &Device<'_>) -> Result<Gpu, NvmlError> {
    let pci = |pci: nvml_wrapper::struct_wrappers::device::PciInfo| {
        format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
    };
    let partitioned = device.mig_mode().is_ok_and(|mode| mode.current != 0).then(|| {
        Ending::new(Kind::Setup, "MIG is on, and fleetctl tests only whole cards")
            .with_remedy("Turn MIG off with `nvidia-smi -mig 0`.")
    });
    let prohibited = matches!(device.compute_mode(), Ok(ComputeMode::Prohibited)).then(|| {
        Ending::new(Kind::Setup, "its compute mode is Prohibited")
            .with_remedy("Allow work with `nvidia-smi -c DEFAULT`.")
    });
    Ok(Gpu {
        index: 0,
        uuid: device.uuid()?,
        pci_address: device.pci_info().map(pci).unwrap_or_default(),
        serial: device.serial().unwrap_or_default(),
        model: device.name().unwrap_or_default(),
        arch: device
            .cuda_compute_capability()
            .map(|it| format!("sm_{}{}", it.major, it.minor))
            .unwrap_or_default(),
        memory_mib: memory(device).map_or(0, |memory| memory.total >> 20),
        vbios: device.vbios_version().unwrap_or_default(),
        power_limit_w: device.enforced_power_limit().ok().map(|milliwatts| milliwatts / 1000),
        slowdown_c: limit(
            device,
            TemperatureThreshold::Slowdown,
            field_id::NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT,
        ),
        shutdown_c: limit(
            device,
            TemperatureThreshold::Shutdown,
            field_id::NVML_FI_DEV_TEMPERATURE_SHUTDOWN_TLIMIT,
        ),
        desktop: device.is_display_active().unwrap_or(false)
            || usage(device).graphics_processes.unwrap_or(0) > 0,
        obstacle: partitioned.or(prohibited),
        health: Some(super::health::read(device)),
        ecc: device.is_ecc_enabled().ok().map(|mode| mode.currently_enabled),
        default_power_limit_w: device
            .power_management_limit_default()
            .ok()
            .map(|milliwatts| milliwatts / 1000),
    })
}

/// Without a temperature there is no reading: the guard would be blind.
pub fn read(device: &Device<'_>) -> Result<Reading, NvmlError> {
    Ok(Reading {
        unix_ms: fleet_proto::unix_ms(),
        temperature_c: Some(device.temperature(TemperatureSensor::Gpu)? as i32),
        power_w: device.power_usage().ok().map(|milliwatts| milliwatts / 1000),
        sm_clock_mhz: device.clock_info(Clock::SM).ok(),
        memory_clock_mhz: device.clock_info(Clock::Memory).ok(),
        fan_percent: device.fan_speed(0).ok(),
        throttle_reasons: device.current_throttle_reasons().ok().map(|reasons| reasons.bits()),
        usage: None,
    })
}

pub fn usage(device: &Device<'_>) -> Usage {
    let library = device.nvml().lib();
    let computing = processes(device, library.nvmlDeviceGetComputeRunningProcesses.as_ref().ok());
    let drawing = processes(device, library.nvmlDeviceGetGraphicsRunningProcesses.as_ref().ok());
    // Browsers and compositors are in both lists, and belong to the desktop.
    let of_desktop = |process: &raw::nvmlProcessInfo_v1_t| {
        let small =
            process.usedGpuMemory <= LARGEST_DESKTOP_PROCESS || process.usedGpuMemory == MEMORY_NOT_KNOWN;
        small && drawing.iter().flatten().any(|other| other.pid == process.pid)
    };
    Usage {
        compute_processes: computing
            .map(|all| all.iter().filter(|process| !of_desktop(process)).count() as u32),
        graphics_processes: drawing.as_ref().map(|all| all.len() as u32),
        used_mib: memory(device).map(|memory| memory.used >> 20),
        utilization_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
    }
}

pub fn holders(device: &Device<'_>) -> Holders {
    let computing = processes(device, device.nvml().lib().nvmlDeviceGetComputeRunningProcesses.as_ref().ok());
    let named = |process: &raw::nvmlProcessInfo_v1_t| {
        (process.pid, device.nvml().sys_process_name(process.pid, 256).unwrap_or_default())
    };
    Holders { processes: computing.iter().flatten().map(named).collect() }
}

/// Uses the first version of the call. Driver 470 lacks the third, and 535 changed the size of its entries.
fn processes(device: &Device<'_>, list: Option<&ListProcesses>) -> Option<Vec<raw::nvmlProcessInfo_v1_t>> {
    let mut entries = vec![raw::nvmlProcessInfo_v1_t { pid: 0, usedGpuMemory: 0 }; MAX_PROCESSES];
    let mut count = MAX_PROCESSES as u32;
    // SAFETY: the handle is live, and the buffer holds `count` entries.
    let status = unsafe { list?(device.handle(), &mut count, entries.as_mut_ptr()) };
    entries.truncate(count as usize);
    (status == 0).then_some(entries)
}

/// The wrapper uses a version of this call that driver 470 lacks.
fn memory(device: &Device<'_>) -> Option<raw::nvmlMemory_t> {
    let mut memory = raw::nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: the handle is live, and the result has the type in nvml.h.
    let status =
        unsafe { device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref().ok()?(device.handle(), &mut memory) };
    (status == 0).then_some(memory)
}

/// Hopper and later give a limit as an offset on a margin that falls as the card heats.
fn limit(device: &Device<'_>, threshold: TemperatureThreshold, offset_field: u32) -> Option<i32> {
    let from_margin = || {
        let temperature = device.temperature(TemperatureSensor::Gpu).ok()? as i32;
        temperature.checked_add(margin(device)?)?.checked_sub(signed_field(device, offset_field)?)
    };
    let plausible = |limit: &i32| PLAUSIBLE_LIMITS_C.contains(limit);
    from_margin().filter(plausible).or(device
        .temperature_threshold(threshold)
        .ok()
        .map(|limit| limit as i32)
        .filter(plausible))
}

pub fn margin(device: &Device<'_>) -> Option<i32> {
    let version = 1 << 24 | size_of::<raw::nvmlMarginTemperature_t>() as u32;
    let mut margin = raw::nvmlMarginTemperature_t { version, marginTemperature: 0 };
    // SAFETY: the handle is live, and the result states its own version and size.
    let status = unsafe {
        device.nvml().lib().nvmlDeviceGetMarginTemperature.as_ref().ok()?(device.handle(), &mut margin)
    };
    (status == 0).then_some(margin.marginTemperature)
}

/// The wrapper lacks this call, and the driver answers it only for root.
pub fn sram_threshold_exceeded(device: &Device<'_>) -> Option<bool> {
    let get = device.nvml().lib().nvmlDeviceGetSramEccErrorStatus.as_ref().ok()?;
    let version = 1 << 24 | size_of::<raw::nvmlEccSramErrorStatus_t>() as u32;
    // SAFETY: the handle is live, and the result is plain data that states its own version and size.
    unsafe {
        let mut status = raw::nvmlEccSramErrorStatus_t { version, ..std::mem::zeroed() };
        (get(device.handle(), &mut status) == 0).then_some(status.bThresholdExceeded != 0)
    }
}

/// The wrapper refuses signed fields.
pub fn signed_field(device: &Device<'_>, id: u32) -> Option<i32> {
    let get = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    // SAFETY: the field is plain data, for which zeros are valid, and NVML is told that there is one.
    unsafe {
        let mut field = raw::nvmlFieldValue_t { fieldId: id, ..std::mem::zeroed() };
        (get(device.handle(), 1, &mut field) == 0 && field.nvmlReturn == 0).then_some(field.value.siVal)
    }
}
