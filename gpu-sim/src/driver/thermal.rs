//! What NVML says of a card's temperatures, power and clocks.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use fleet_proto::{HARDWARE_SLOWDOWN, IDLE, POWER_BRAKE, THERMAL_CAP, THERMAL_SLOWDOWN};
use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::nvmlMarginTemperature_t;

use super::nvml::{
    ARGUMENT_VERSION_MISMATCH, INVALID_ARGUMENT, NOT_SUPPORTED, card, give, only_if, since, working,
};
use super::{Out, Status, export};
use crate::CardState;
use crate::fault::Kind;
use crate::node::{CardSpec, TARGET_SPEED};
use crate::profile::{LimitForm, MAXIMUM_BELOW_SLOWDOWN_C};

/// The first driver that has the call for the margin.
const MARGIN_SINCE: u32 = 570;
const POWER_CAP: u64 = 0x4;
/// Where a card states no limit for its memory.
const USUAL_MEMORY_MAX_C: i32 = 95;

fn core_c(state: &CardState) -> i32 {
    state.temperature_c.round() as i32
}

/// The share of its clock that is left to it while its memory is what is hot.
fn cap(card: &CardSpec, state: &CardState) -> Option<f64> {
    card.thermal_cap(state.temperature_c)
        .filter(|_| state.loaded())
}

/// `None` for a field that the card lacks.
pub fn field(card: &CardSpec, state: &CardState, id: u32) -> Option<i32> {
    let thermal = card.profile.thermal;
    let has_margins = thermal.form == LimitForm::Margins;
    match id {
        NVML_FI_DEV_MEMORY_TEMP => {
            let usual = core_c(state) + thermal.memory_above_core_c?;
            Some(cap(card, state).map_or(usual, |_| {
                thermal.memory_max_c.unwrap_or(USUAL_MEMORY_MAX_C)
            }))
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

/// As a share of its top clock.
fn clock(card: &CardSpec, state: &CardState) -> f64 {
    let own = match cap(card, state) {
        _ if state.throttled(card) => 0.5,
        Some(share) => share,
        None if state.at_target(card) => TARGET_SPEED,
        None => 1.0,
    };
    own * card.recorded_slowdown().unwrap_or(1.0)
}

export! {
    fn nvmlDeviceGetTemperature(handle: usize, sensor: u32, celsius: Out<'_, i32>) {
        if sensor == 0 { give(celsius, core_c(&card(handle)?.1)) } else { Err(INVALID_ARGUMENT) }
    }

    fn nvmlDeviceGetTemperatureThreshold(handle: usize, which: u32, celsius: Out<'_, i32>) {
        let (card, _) = card(handle)?;
        let thermal = card.profile.thermal;
        // NVIDIA means to withdraw these from cards with T.Limit. Here that comes with the call for the margin.
        let states_limits = match thermal.form {
            LimitForm::Temperatures => true,
            LimitForm::Margins => since(MARGIN_SINCE).is_err(),
            LimitForm::Unstated => false,
        };
        let set_target = card.find(|it| if let Kind::TemperatureTarget { celsius } = it { Some(celsius as i32) } else { None });
        let answer = match which {
            0 => states_limits.then_some(thermal.shutdown_c),
            1 => states_limits.then_some(thermal.slowdown_c),
            2 => thermal.memory_max_c,
            3 => states_limits.then_some(thermal.maximum_c),
            5 => set_target.or(thermal.target_c),
            _ => None,
        };
        give(celsius, answer.ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetMarginTemperature(handle: usize, margin: Option<&mut nvmlMarginTemperature_t>) {
        since(MARGIN_SINCE)?;
        let (card, state) = card(handle)?;
        let margin = margin.ok_or(INVALID_ARGUMENT)?;
        only_if(card.profile.thermal.form == LimitForm::Margins)?;
        if margin.version != (1 << 24 | size_of::<nvmlMarginTemperature_t>() as u32) {
            return Err(ARGUMENT_VERSION_MISMATCH);
        }
        // It follows whichever sensor is nearest its limit.
        let of_core = card.profile.thermal.maximum_c - core_c(&state);
        margin.marginTemperature = cap(card, &state).map_or(of_core, |_| of_core.min(0));
        Ok(())
    }

    fn nvmlDeviceGetEnforcedPowerLimit(handle: usize, milliwatts: Out<'_, u32>) {
        give(milliwatts, card(handle)?.0.power_limit_w().ok_or(NOT_SUPPORTED)?.saturating_mul(1000))
    }

    fn nvmlDeviceGetPowerManagementDefaultLimit(handle: usize, milliwatts: Out<'_, u32>) {
        give(milliwatts, 1000 * card(handle)?.0.profile.default_power_limit_w.ok_or(NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetPowerUsage(handle: usize, milliwatts: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        let idle_w = card.profile.idle_w.ok_or(NOT_SUPPORTED)?;
        let limit_w = f64::from(card.power_limit_w().unwrap_or(card.model.tdp_w));
        let loaded_w = limit_w * f64::from(state.draw.percent()) / 100.0 * clock(card, &state);
        let watts = if working(card, &state) { idle_w.max(loaded_w as u32) } else { idle_w };
        give(milliwatts, watts.saturating_mul(1000))
    }

    fn nvmlDeviceGetClockInfo(handle: usize, which: u32, megahertz: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        let loaded = (f64::from(card.profile.max_sm_mhz) * clock(card, &state)).round() as u32;
        let core = if working(card, &state) { loaded } else { card.profile.idle_sm_mhz };
        give(megahertz, *[core, core, card.profile.max_memory_mhz].get(which as usize).ok_or(INVALID_ARGUMENT)?)
    }

    fn nvmlDeviceGetMaxClockInfo(handle: usize, which: u32, megahertz: Out<'_, u32>) {
        let profile = &card(handle)?.0.profile;
        let clocks = [profile.max_sm_mhz, profile.max_sm_mhz, profile.max_memory_mhz];
        give(megahertz, *clocks.get(which as usize).ok_or(INVALID_ARGUMENT)?)
    }

    fn nvmlDeviceGetFanSpeed_v2(handle: usize, fan: u32, percent: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        only_if(card.profile.has_fan && fan == 0)?;
        give(percent, (state.temperature_c as u32).saturating_sub(10))
    }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(handle: usize, reasons: Out<'_, u64>) {
        let (card, state) = card(handle)?;
        let thermal = card.profile.thermal;
        let is_past_maximum = thermal.form == LimitForm::Margins && core_c(&state) >= thermal.maximum_c + MAXIMUM_BELOW_SLOWDOWN_C;
        let own = match () {
            () if state.throttled(card) => HARDWARE_SLOWDOWN | THERMAL_CAP | THERMAL_SLOWDOWN,
            () if state.at_target(card) || cap(card, &state).is_some() || is_past_maximum => POWER_CAP | THERMAL_CAP,
            () if working(card, &state) => POWER_CAP,
            () => IDLE,
        };
        let brake = if state.braked() { HARDWARE_SLOWDOWN | POWER_BRAKE } else { 0 };
        give(reasons, own | brake | card.profile.standing_reasons)
    }
}
