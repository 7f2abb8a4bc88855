//! What NVML says of a card. A query that the card lacks gives nothing, never zero.

use fleet_proto::ending::Kind;
use fleet_proto::{Driver, Ending, Gpu, Holders, Reading, Usage};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{
    Clock, ComputeMode, TemperatureSensor, TemperatureThreshold,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::{self as raw, field_id};

use super::nvml_raw::{self, memory, processes};

/// Anything else is an offset or a placeholder, not a limit in degrees.
const PLAUSIBLE_LIMITS_C: std::ops::RangeInclusive<i32> = 60..=130;
/// Every recorded card has its limits within 8 C of a margin of 0.
const PLAUSIBLE_MARGIN_LIMITS_C: std::ops::RangeInclusive<i32> = -30..=10;
/// A card with no sensor in its memory may answer 0.
const PLAUSIBLE_MEMORY_C: std::ops::RangeInclusive<i32> = 1..=150;
/// A process that computes and draws, and holds more than this, is a job and no part of a desktop.
const LARGEST_DESKTOP_PROCESS: u64 = 1 << 30;
const MEMORY_NOT_KNOWN: u64 = !0;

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

pub fn ending(error: &NvmlError) -> Ending {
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

pub fn describe(device: &Device<'_>) -> Result<Gpu, NvmlError> {
    let pci = |pci: nvml_wrapper::struct_wrappers::device::PciInfo| {
        format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
    };
    let partitioned = device
        .mig_mode()
        .is_ok_and(|mode| mode.current != 0)
        .then(|| {
            Ending::new(
                Kind::Setup,
                "MIG is on, and fleetctl tests only whole cards",
            )
            .with_remedy("Turn MIG off with `nvidia-smi -mig 0`.")
        });
    let prohibited = matches!(device.compute_mode(), Ok(ComputeMode::Prohibited)).then(|| {
        Ending::new(Kind::Setup, "its compute mode is Prohibited")
            .with_remedy("Allow work with `nvidia-smi -c DEFAULT`.")
    });
    let margin_limit = |id| {
        nvml_raw::degrees(device, id).filter(|offset| PLAUSIBLE_MARGIN_LIMITS_C.contains(offset))
    };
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
        power_limit_w: device
            .enforced_power_limit()
            .ok()
            .map(|milliwatts| milliwatts / 1000),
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
        obstacle: partitioned.or(prohibited),
        health: Some(super::health::read(device)),
        ecc: device
            .is_ecc_enabled()
            .ok()
            .map(|mode| mode.currently_enabled),
        default_power_limit_w: device
            .power_management_limit_default()
            .ok()
            .map(|milliwatts| milliwatts / 1000),
    })
}

/// Without a temperature there is no reading: the guard would be blind.
pub fn read(device: &Device<'_>) -> Result<Reading, NvmlError> {
    Ok(Reading {
        unix_ms: fleet_platform::unix_ms(),
        temperature_c: Some(device.temperature(TemperatureSensor::Gpu)? as i32),
        // Before the reasons for throttling, which then cannot be older than the margin that they are to bear out.
        margin_c: nvml_raw::margin(device),
        memory_temperature_c: nvml_raw::degrees(device, field_id::NVML_FI_DEV_MEMORY_TEMP)
            .filter(|celsius| PLAUSIBLE_MEMORY_C.contains(celsius)),
        power_w: device
            .power_usage()
            .ok()
            .map(|milliwatts| milliwatts / 1000),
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

pub fn usage(device: &Device<'_>) -> Usage {
    let library = device.nvml().lib();
    let computing = processes(
        device,
        library.nvmlDeviceGetComputeRunningProcesses.as_ref().ok(),
    );
    let drawing = processes(
        device,
        library.nvmlDeviceGetGraphicsRunningProcesses.as_ref().ok(),
    );
    // Browsers and compositors are in both lists, and belong to the desktop.
    let of_desktop = |process: &raw::nvmlProcessInfo_v1_t| {
        let small = process.usedGpuMemory <= LARGEST_DESKTOP_PROCESS
            || process.usedGpuMemory == MEMORY_NOT_KNOWN;
        small
            && drawing
                .iter()
                .flatten()
                .any(|other| other.pid == process.pid)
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
    let computing = processes(
        device,
        device
            .nvml()
            .lib()
            .nvmlDeviceGetComputeRunningProcesses
            .as_ref()
            .ok(),
    );
    let named = |process: &raw::nvmlProcessInfo_v1_t| {
        (
            process.pid,
            device
                .nvml()
                .sys_process_name(process.pid, 256)
                .unwrap_or_default(),
        )
    };
    Holders {
        processes: computing.iter().flatten().map(named).collect(),
    }
}

/// A card with T.Limit may give an offset here, or nothing.
fn threshold(device: &Device<'_>, which: TemperatureThreshold) -> Option<i32> {
    let celsius = device.temperature_threshold(which).ok()? as i32;
    PLAUSIBLE_LIMITS_C.contains(&celsius).then_some(celsius)
}

/// Two transfers a clock, over the whole width of the bus.
fn peak_gb_per_s(device: &Device<'_>) -> Option<u32> {
    let bytes_a_clock = 2 * u64::from(device.memory_bus_width().ok()?) / 8;
    (bytes_a_clock * u64::from(device.max_clock_info(Clock::Memory).ok()?) / 1000)
        .try_into()
        .ok()
}
