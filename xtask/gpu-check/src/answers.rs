//! Records what the driver and NVML answer, refusals included, for comparison with the simulator.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::fmt::Debug;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use fleet_agent::child::{health, nvml, nvml_raw};
use nvml_wrapper::enum_wrappers::device::TemperatureThreshold;
use nvml_wrapper::{Device, Nvml};
use serde_json::{Map, Value, json};

/// The ids of CUDA's attributes and of NVML's fields, to beyond the last of any driver so far.
const ATTRIBUTES: std::ops::Range<u32> = 1..160;
const FIELDS: std::ops::Range<u32> = 1..300;
/// Each field is asked for the first two NVLinks, for the last of 18, and for all of them.
const SCOPES: [u32; 4] = [0, 1, 17, nvml_raw::ALL_LINKS];
const READING_INTERVAL: Duration = Duration::from_millis(500);

/// An answer as Rust prints it, which keeps the detail of a refusal.
fn shown(answer: impl Debug) -> Value {
    format!("{answer:?}").into()
}

/// Asks the driver and NVML everything, about every card.
pub fn collect() -> Value {
    let of_nvml = Nvml::init().map_or_else(shown, |nvml| nvml_answers(&nvml));
    json!({
        "simulated": stress_kernels::gpu::driver_is_simulated(),
        "nvml": of_nvml,
        "cuda": cuda_answers(),
    })
}

fn nvml_answers(nvml: &Nvml) -> Value {
    let mut cards = Vec::new();
    for index in 0..nvml.device_count().unwrap_or(0) {
        cards.push(match nvml.device_by_index(index) {
            Ok(device) => card(&device),
            Err(refusal) => shown(refusal),
        });
    }
    json!({
        "driver": shown(nvml.sys_driver_version()),
        "cuda": shown(nvml.sys_cuda_driver_version()),
        "cards": cards,
    })
}

/// Prints a line for each reading of each card, T.Limit included, until it is stopped.
pub fn watch(longest: Duration) -> anyhow::Result<()> {
    let nvml = Nvml::init()?;
    let began = Instant::now();
    while began.elapsed() < longest {
        for index in 0..nvml.device_count()? {
            let reading = nvml
                .device_by_index(index)
                .and_then(|device| nvml::read(&device));
            println!(
                "{:.1} s, card {index}: {reading:?}",
                began.elapsed().as_secs_f64()
            );
        }
        std::thread::sleep(READING_INTERVAL);
    }
    Ok(())
}

/// The return code, the type and the value of each field, by its id.
fn fields(device: &Device<'_>, scope: u32) -> Value {
    let field = |id: u32| {
        let answers = nvml_raw::fields(device, [(id, scope)]);
        (id.to_string(), answers.first().map_or(Value::Null, shown))
    };
    FIELDS.map(field).collect::<Map<_, _>>().into()
}

fn card(device: &Device<'_>) -> Value {
    use TemperatureThreshold::{AcousticCurr, GpuMax, MemoryMax, Shutdown, Slowdown};
    let as_the_agent_reads_it = [
        shown(nvml::describe(device)),
        shown(nvml::read(device)),
        shown(nvml::usage(device)),
        shown(health::read(device)),
    ];
    let thresholds = [Shutdown, Slowdown, GpuMax, MemoryMax, AcousticCurr]
        .map(|which| shown((which, device.temperature_threshold(which))));
    let mut fields_by_scope = Map::new();
    for scope in SCOPES {
        fields_by_scope.insert(scope.to_string(), fields(device, scope));
    }
    json!({
        "as_the_agent_reads_it": as_the_agent_reads_it,
        "thresholds": thresholds,
        "margin": nvml_raw::margin(device),
        "fields_by_scope": fields_by_scope,
        "fabric": shown(nvml_raw::fabric(device)),
        "memory_v2": shown(device.memory_info()),
        "compute_processes_v3": shown(device.running_compute_processes()),
        "serial": shown(device.serial()),
        "fan": shown(device.fan_speed(0)),
        "display_active": shown(device.is_display_active()),
        "compute_mode": shown(device.compute_mode()),
        "mig": shown(device.mig_mode()),
        "ecc": shown(device.is_ecc_enabled()),
        "pcie_width": shown((device.current_pcie_link_width(), device.max_pcie_link_width())),
        "pcie_generation": shown((device.current_pcie_link_gen(), device.max_pcie_link_gen())),
        "pcie_replays": shown(device.pcie_replay_counter()),
    })
}

fn cuda_answers() -> Value {
    type GetAttribute = unsafe extern "C" fn(&mut i32, u32, i32) -> u32;
    let mut count = 0;
    // SAFETY: the library is there before it is called, and the signature is cuda.h's with the
    // enums as numbers.
    unsafe {
        if !sys::is_culib_present() {
            return "libcuda was not found".into();
        }
        let status = sys::cuInit(0) as u32;
        sys::cuDeviceGetCount(&mut count);
        let Ok(get) = sys::culib().get::<GetAttribute>("cuDeviceGetAttribute") else {
            return json!({"init": status});
        };
        let mut devices = Vec::new();
        for device in 0..count {
            let mut attributes = Map::new();
            for id in ATTRIBUTES {
                let mut value = 0;
                let answer = match get(&mut value, id, device) {
                    0 => json!(value),
                    error => json!({"error": error}),
                };
                attributes.insert(id.to_string(), answer);
            }
            devices.push(attributes);
        }
        json!({"init": status, "attributes": devices})
    }
}
