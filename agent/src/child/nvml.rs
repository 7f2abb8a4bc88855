//! What NVML says of a card. A query that the card lacks gives `None`, never zero.

use fleet_proto::ending::Kind;
use fleet_proto::{Driver, Ending, Gpu, Holders, Reading, Usage};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{
    Clock, ComputeMode, TemperatureSensor, TemperatureThreshold,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper_sys::bindings::{self as raw, field_id};

use super::nvml_raw::{self, compute_processes, graphics_processes, memory};

/// Anything else is an offset or a placeholder, not a limit in degrees.
const PLAUSIBLE_LIMITS_C: std::ops::RangeInclusive<i32> = 60..=130;
/// Every recorded card has its limits within 8 C of a margin of 0.
const PLAUSIBLE_MARGIN_LIMITS_C: std::ops::RangeInclusive<i32> = -30..=10;
/// A card with no sensor in its memory may answer 0.
const PLAUSIBLE_MEMORY_C: std::ops::RangeInclusive<i32> = 1..=150;
/// A process that computes and draws, and holds more than this, is a job and no part of a desktop.
const LARGEST_DESKTOP_PROCESS_BYTES: u64 = 1 << 30;
/// What NVML gives as a process's memory where it cannot tell.
const MEMORY_NOT_KNOWN: u64 = u64::MAX;
const MAX_PROCESS_NAME_BYTES: usize = 256;

/// Says why NVML did not start, and what to do about it.
pub(super) fn unusable_driver(error: &NvmlError) -> Driver {
    let (problem, remedy) = match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => (
            "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)".into(),
            "Install the NVIDIA driver. In a container, pass the GPUs in and \
             set NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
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
            "In a container, restart it: a reload of systemd can take its devices away. \
             Elsewhere, check /dev/nvidia*.",
        ),
        other => (
            format!("NVML does not start: {other}"),
            "Check that `nvidia-smi` works where the agent runs.",
        ),
    };
    let absent = matches!(
        error,
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound
    );
    Driver {
        problem,
        remedy: remedy.into(),
        absent,
        ..Driver::default()
    }
}

/// The ending of a task whose card can no longer be read.
pub(super) fn ending(error: &NvmlError) -> Ending {
    match error {
        NvmlError::GpuLost => Ending::new(
            Kind::CardLost,
            "NVML says that the card has fallen off the bus",
        ),
        other => Ending::new(
            Kind::NoTelemetry,
            format!("NVML cannot read the card: {other}"),
        ),
    }
}

/// The address as sysfs writes it.
fn pci_address(pci: PciInfo) -> String {
    format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
}

/// A card's PCI address, which is empty if NVML does not give it.
pub(super) fn address_of(device: &Device<'_>) -> String {
    device.pci_info().map(pci_address).unwrap_or_default()
}

fn watts(milliwatts: u32) -> u32 {
    milliwatts / 1000
}

/// A setting of the card that allows no test.
fn setup_obstacle(device: &Device<'_>) -> Option<Ending> {
    let (problem, remedy) = if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        (
            "MIG is on, and fleetctl tests only whole cards",
            "Turn MIG off with `nvidia-smi -mig 0`.",
        )
    } else if matches!(device.compute_mode(), Ok(ComputeMode::Prohibited)) {
        (
            "its compute mode is Prohibited",
            "Allow work with `nvidia-smi -c DEFAULT`.",
        )
    } else {
        return None;
    };
    Some(Ending::new(Kind::Setup, problem).with_remedy(remedy))
}

/// What a card is, with its limits and its health. The caller fills in its index.
pub fn describe(device: &Device<'_>) -> Result<Gpu, NvmlError> {
    let margin_limit = |id| {
        nvml_raw::degrees(device, id).filter(|offset| PLAUSIBLE_MARGIN_LIMITS_C.contains(offset))
    };
    Ok(Gpu {
        index: 0,
        uuid: device.uuid()?,
        pci_address: address_of(device),
        serial: device.serial().unwrap_or_default(),
        model: device.name().unwrap_or_default(),
        arch: device
            .cuda_compute_capability()
            .map(|version| format!("sm_{}{}", version.major, version.minor))
            .unwrap_or_default(),
        memory_mib: memory(device).map_or(0, |memory| memory.total >> 20),
        vbios: device.vbios_version().unwrap_or_default(),
        power_limit_w: device.enforced_power_limit().ok().map(watts),
        slowdown_c: threshold(device, TemperatureThreshold::Slowdown),
        shutdown_c: threshold(device, TemperatureThreshold::Shutdown),
        slowdown_margin_c: margin_limit(field_id::NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT),
        shutdown_margin_c: margin_limit(field_id::NVML_FI_DEV_TEMPERATURE_SHUTDOWN_TLIMIT),
        target_c: threshold(device, TemperatureThreshold::AcousticCurr),
        memory_max_c: threshold(device, TemperatureThreshold::MemoryMax),
        max_sm_clock_mhz: device.max_clock_info(Clock::SM).ok(),
        peak_gb_per_s: peak_gb_per_s(device),
        coherent_memory: nvml_raw::has_c2c_link(device),
        desktop: device.is_display_active().unwrap_or(false)
            || usage(device).graphics_processes.unwrap_or(0) > 0,
        obstacle: setup_obstacle(device),
        health: Some(super::health::read(device)),
        ecc: device
            .is_ecc_enabled()
            .ok()
            .map(|mode| mode.currently_enabled),
        default_power_limit_w: device.power_management_limit_default().ok().map(watts),
    })
}

/// Reads a card's sensors. Without a temperature it fails, because the guard would be blind.
pub fn read(device: &Device<'_>) -> Result<Reading, NvmlError> {
    Ok(Reading {
        unix_ms: fleet_platform::unix_ms(),
        temperature_c: Some(device.temperature(TemperatureSensor::Gpu)? as i32),
        // The reasons for throttling are to bear the margin out, so they must be read after it.
        margin_c: nvml_raw::margin(device),
        memory_temperature_c: nvml_raw::degrees(device, field_id::NVML_FI_DEV_MEMORY_TEMP)
            .filter(|celsius| PLAUSIBLE_MEMORY_C.contains(celsius)),
        power_w: device.power_usage().ok().map(watts),
        sm_clock_mhz: device.clock_info(Clock::SM).ok(),
        memory_clock_mhz: device.clock_info(Clock::Memory).ok(),
        fan_percent: device.fan_speed(0).ok(),
        throttle_reasons: device
            .current_throttle_reasons()
            .ok()
            .map(|reasons| reasons.bits()),
        usage: None,
    })
}

/// Who uses a card, and how much.
pub fn usage(device: &Device<'_>) -> Usage {
    let computing = compute_processes(device);
    let drawing = graphics_processes(device);
    let count_jobs = |processes: Vec<raw::nvmlProcessInfo_v1_t>| {
        let drawing = drawing.as_deref().unwrap_or_default();
        let jobs = processes
            .iter()
            .filter(|process| !is_part_of_desktop(process, drawing));
        jobs.count() as u32
    };
    Usage {
        compute_processes: computing.map(count_jobs),
        graphics_processes: drawing.as_ref().map(|all| all.len() as u32),
        used_mib: memory(device).map(|memory| memory.used >> 20),
        utilization_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
    }
}

/// Browsers and compositors both compute and draw, and hold little memory.
fn is_part_of_desktop(
    process: &raw::nvmlProcessInfo_v1_t,
    drawing: &[raw::nvmlProcessInfo_v1_t],
) -> bool {
    let bytes = process.usedGpuMemory;
    let is_small = bytes <= LARGEST_DESKTOP_PROCESS_BYTES || bytes == MEMORY_NOT_KNOWN;
    is_small && drawing.iter().any(|other| other.pid == process.pid)
}

/// The processes that compute on a card, with their names where those can be found.
pub(super) fn holders(device: &Device<'_>) -> Holders {
    let library = device.nvml();
    let mut holders = Holders::default();
    for process in compute_processes(device).unwrap_or_default() {
        let name = library.sys_process_name(process.pid, MAX_PROCESS_NAME_BYTES);
        holders
            .processes
            .insert(process.pid, name.unwrap_or_default());
    }
    holders
}

/// One of the card's limits in degrees. A card with T.Limit may give an offset, which is ignored.
fn threshold(device: &Device<'_>, which: TemperatureThreshold) -> Option<i32> {
    let celsius = device.temperature_threshold(which).ok()? as i32;
    PLAUSIBLE_LIMITS_C.contains(&celsius).then_some(celsius)
}

/// The memory's bandwidth in theory: two transfers a clock, over the whole width of the bus.
fn peak_gb_per_s(device: &Device<'_>) -> Option<u32> {
    let bus_bits = u64::from(device.memory_bus_width().ok()?);
    let clock_mhz = u64::from(device.max_clock_info(Clock::Memory).ok()?);
    let bytes_a_clock = 2 * bus_bits / 8;
    let mb_per_s = bytes_a_clock * clock_mhz;
    (mb_per_s / 1000).try_into().ok()
}
