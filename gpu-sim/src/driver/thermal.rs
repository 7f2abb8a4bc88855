//! What NVML says of a card's temperatures, power and clocks.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use fleet_proto::{HARDWARE_SLOWDOWN, IDLE, POWER_BRAKE, THERMAL_CAP, THERMAL_SLOWDOWN};
use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::nvmlMarginTemperature_t;

use super::nvml::{
    INVALID_ARGUMENT, NOT_SUPPORTED, card, check_version, give, only_if, since, spec_of, state_of,
    working,
};
use super::{Out, Status, export, require};
use crate::CardState;
use crate::card::{CardSpec, TARGET_SPEED};
use crate::profile::{LimitForm, MAXIMUM_BELOW_SLOWDOWN_C, USUAL_MEMORY_MAX_C};

/// The first driver that has the call for the margin.
const MARGIN_SINCE: u32 = 570;
/// The reason for throttling that any card under full load shows.
const POWER_CAP: u64 = 0x4;
/// The share of its top clock that a card keeps when the hardware slows it for heat.
const SLOWDOWN_SPEED: f64 = 0.5;
const CORE_SENSOR: u32 = 0;
/// A fan's speed in percent is this far below the temperature in degrees.
const FAN_OFFSET: u32 = 10;

fn core_c(state: &CardState) -> i32 {
    state.temperature_c.round() as i32
}

/// The share of its clock that a `thermal-cap` fault leaves the card just now. That fault stands
/// for memory that is too hot, while the core is not.
fn cap(card: &CardSpec, state: &CardState) -> Option<f64> {
    if !state.loaded() {
        return None;
    }
    card.thermal_cap(state.temperature_c)
}

/// The value of one of NVML's fields that are in degrees, or `None` if the card lacks it.
pub fn field(card: &CardSpec, state: &CardState, id: u32) -> Option<i32> {
    let thermal = card.profile.thermal;
    let has_margins = thermal.form == LimitForm::Margins;
    match id {
        NVML_FI_DEV_MEMORY_TEMP => {
            let usual_c = core_c(state) + thermal.memory_above_core_c?;
            let limit_c = thermal.memory_max_c.unwrap_or(USUAL_MEMORY_MAX_C);
            let is_capped = cap(card, state).is_some();
            Some(if is_capped { limit_c } else { usual_c })
        }
        NVML_FI_DEV_TEMPERATURE_SHUTDOWN_TLIMIT if has_margins => {
            Some(thermal.maximum_c - thermal.shutdown_c)
        }
        NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT if has_margins => {
            Some(thermal.maximum_c - thermal.slowdown_c)
        }
        _ => None,
    }
}

/// One of the card's temperature limits, by NVML's number for it.
fn threshold_c(card: &CardSpec, which: u32) -> Option<i32> {
    const SHUTDOWN: u32 = 0;
    const SLOWDOWN: u32 = 1;
    const MEMORY_MAX: u32 = 2;
    const GPU_MAX: u32 = 3;
    const TARGET: u32 = 5;
    let thermal = card.profile.thermal;
    // NVIDIA means to withdraw these from cards with T.Limit. Here that comes with the driver that
    // has the call for the margin.
    let states_limits = match thermal.form {
        LimitForm::Temperatures => true,
        LimitForm::Margins => since(MARGIN_SINCE).is_err(),
        LimitForm::Unstated => false,
    };
    match which {
        SHUTDOWN if states_limits => Some(thermal.shutdown_c),
        SLOWDOWN if states_limits => Some(thermal.slowdown_c),
        GPU_MAX if states_limits => Some(thermal.maximum_c),
        MEMORY_MAX => thermal.memory_max_c,
        TARGET => match card.planted_target_c() {
            Some(celsius) => Some(celsius as i32),
            None => thermal.target_c,
        },
        _ => None,
    }
}

/// Its clock under load, as a share of its top clock.
fn clock_share(card: &CardSpec, state: &CardState) -> f64 {
    let for_heat = if state.throttled(card) {
        SLOWDOWN_SPEED
    } else if let Some(share) = cap(card, state) {
        share
    } else if state.at_target(card) {
        TARGET_SPEED
    } else {
        1.0
    };
    for_heat * card.recorded_slowdown().unwrap_or(1.0)
}

fn sm_mhz(card: &CardSpec, state: &CardState) -> u32 {
    if !working(card, state) {
        return card.profile.idle_sm_mhz;
    }
    (f64::from(card.profile.max_sm_mhz) * clock_share(card, state)).round() as u32
}

/// One of the card's clocks, by NVML's number for it, given that of its SMs.
fn clock_mhz(card: &CardSpec, which: u32, sm_mhz: u32) -> Status<u32> {
    const GRAPHICS: u32 = 0;
    const SM: u32 = 1;
    const MEMORY: u32 = 2;
    match which {
        GRAPHICS | SM => Ok(sm_mhz),
        MEMORY => Ok(card.profile.max_memory_mhz),
        _ => Err(INVALID_ARGUMENT),
    }
}

fn power_w(card: &CardSpec, state: &CardState) -> Option<u32> {
    let idle_w = card.profile.idle_w?;
    if !working(card, state) {
        return Some(idle_w);
    }
    let limit_w = f64::from(card.power_limit_w().unwrap_or(card.model.tdp_w));
    let at_top_clock_w = limit_w * f64::from(state.draw.percent()) / 100.0;
    let loaded_w = at_top_clock_w * clock_share(card, state);
    Some(idle_w.max(loaded_w as u32))
}

fn throttle_reasons(card: &CardSpec, state: &CardState) -> u64 {
    let thermal = card.profile.thermal;
    let is_past_maximum = thermal.form == LimitForm::Margins
        && core_c(state) >= thermal.maximum_c + MAXIMUM_BELOW_SLOWDOWN_C;
    let mut reasons = if state.throttled(card) {
        HARDWARE_SLOWDOWN | THERMAL_CAP | THERMAL_SLOWDOWN
    } else if state.at_target(card) || cap(card, state).is_some() || is_past_maximum {
        POWER_CAP | THERMAL_CAP
    } else if working(card, state) {
        POWER_CAP
    } else {
        IDLE
    };
    if state.braked() {
        reasons |= HARDWARE_SLOWDOWN | POWER_BRAKE;
    }
    reasons | card.profile.lasting_throttle_reasons
}

fn give_milliwatts(milliwatts: Out<'_, u32>, watts: Option<u32>) -> Status {
    give(milliwatts, watts.ok_or(NOT_SUPPORTED)?.saturating_mul(1000))
}

export! {
    fn nvmlDeviceGetTemperature(handle: usize, sensor: u32, celsius: Out<'_, i32>) {
        require(sensor == CORE_SENSOR, INVALID_ARGUMENT)?;
        give(celsius, core_c(&state_of(handle)?))
    }

    fn nvmlDeviceGetTemperatureThreshold(handle: usize, which: u32, celsius: Out<'_, i32>) {
        give(celsius, threshold_c(spec_of(handle)?, which).ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetMarginTemperature(handle: usize, margin: Option<&mut nvmlMarginTemperature_t>) {
        since(MARGIN_SINCE)?;
        let (card, state) = card(handle)?;
        let margin = margin.ok_or(INVALID_ARGUMENT)?;
        only_if(card.profile.thermal.form == LimitForm::Margins)?;
        check_version::<nvmlMarginTemperature_t>(margin.version, 1)?;
        // It follows whichever sensor is nearest its limit.
        let of_core = card.profile.thermal.maximum_c - core_c(&state);
        let memory_is_at_limit = cap(card, &state).is_some();
        margin.marginTemperature = if memory_is_at_limit { of_core.min(0) } else { of_core };
        Ok(())
    }

    fn nvmlDeviceGetEnforcedPowerLimit(handle: usize, milliwatts: Out<'_, u32>) {
        give_milliwatts(milliwatts, spec_of(handle)?.power_limit_w())
    }

    fn nvmlDeviceGetPowerManagementDefaultLimit(handle: usize, milliwatts: Out<'_, u32>) {
        give_milliwatts(milliwatts, spec_of(handle)?.profile.default_power_limit_w)
    }

    fn nvmlDeviceGetPowerUsage(handle: usize, milliwatts: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        give_milliwatts(milliwatts, power_w(card, &state))
    }

    fn nvmlDeviceGetClockInfo(handle: usize, which: u32, megahertz: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        give(megahertz, clock_mhz(card, which, sm_mhz(card, &state))?)
    }

    fn nvmlDeviceGetMaxClockInfo(handle: usize, which: u32, megahertz: Out<'_, u32>) {
        let card = spec_of(handle)?;
        give(megahertz, clock_mhz(card, which, card.profile.max_sm_mhz)?)
    }

    fn nvmlDeviceGetFanSpeed_v2(handle: usize, fan: u32, percent: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        only_if(card.profile.has_fan && fan == 0)?;
        give(percent, (state.temperature_c as u32).saturating_sub(FAN_OFFSET))
    }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(handle: usize, reasons: Out<'_, u64>) {
        let (card, state) = card(handle)?;
        give(reasons, throttle_reasons(card, &state))
    }
}
