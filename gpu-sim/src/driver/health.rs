//! What NVML says of a card's memory errors, links and settings.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use nvml_wrapper_sys::bindings::nvmlEccSramErrorStatus_t;

use super::nvml::{ARGUMENT_VERSION_MISMATCH, INVALID_ARGUMENT, card, give, only_if};
use super::{Out, Status, export};
use crate::CardState;
use crate::fault::Kind;
use crate::node::CardSpec;

/// `None` for a field that the card lacks.
pub fn counter(card: &CardSpec, state: &CardState, field: u32) -> Option<u64> {
    let (has_ecc, remaps) = (!card.model.is_consumer(), card.model.target() >= 80);
    let under_load = |rate: fn(Kind) -> Option<f64>| {
        (card.find(rate).unwrap_or(0.0) * state.loaded_ms as f64 / 1000.0) as u64
    };
    Some(match field {
        3 if has_ecc => state.ecc_corrected,
        4 if has_ecc => state.ecc_uncorrected,
        29 if has_ecc && !remaps => card
            .find(|it| if let Kind::RetiredPages { pages } = it { Some(pages) } else { None })
            .unwrap_or(0),
        30 | 31 if has_ecc && !remaps => state.ecc_uncorrected.min(1),
        142 if has_ecc && remaps => 0,
        143 | 144 if has_ecc && remaps => state.ecc_uncorrected.min(1),
        145 if has_ecc && remaps => card.has(Kind::RemapFailed {}).into(),
        // Every link has replayed a few times since the boot.
        94 => {
            700 + under_load(|it| if let Kind::PcieReplays { a_second } = it { Some(a_second) } else { None })
        }
        38 | 45 | 52 if card.model.nvlinks() > 0 => 0,
        59 if card.model.nvlinks() > 0 => {
            under_load(|it| if let Kind::NvlinkErrors { a_second } = it { Some(a_second) } else { None })
        }
        _ => return None,
    })
}

export! {
    fn nvmlDeviceGetEccMode(handle: usize, current: Out<'_, u32>, pending: Out<'_, u32>) {
        only_if(!card(handle)?.0.model.is_consumer())?;
        give(current, 1).and(give(pending, 1))
    }

    fn nvmlDeviceGetSramEccErrorStatus(handle: usize, status: Option<&mut nvmlEccSramErrorStatus_t>) {
        const VERSION_1: u32 = 0x100_0068;
        let ((card, _), status) = (card(handle)?, status.ok_or(INVALID_ARGUMENT)?);
        only_if(!card.model.is_consumer() && card.model.target() >= 80)?;
        if status.version != VERSION_1 {
            return Err(ARGUMENT_VERSION_MISMATCH);
        }
        status.bThresholdExceeded = card.has(Kind::SramThreshold {}).into();
        Ok(())
    }

    fn nvmlDeviceGetMaxPcieLinkWidth(handle: usize, lanes: Out<'_, u32>) {
        card(handle).and_then(|_| give(lanes, 16))
    }

    fn nvmlDeviceGetCurrPcieLinkWidth(handle: usize, lanes: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        give(lanes, if state.loaded() { card.lanes() } else { card.wired_lanes() })
    }

    fn nvmlDeviceGetCurrPcieLinkGeneration(handle: usize, generation: Out<'_, u32>) {
        give(generation, if card(handle)?.1.loaded() { 3 } else { 1 })
    }

    fn nvmlDeviceGetNvLinkState(handle: usize, link: u32, active: Out<'_, u32>) {
        let (card, _) = card(handle)?;
        only_if(card.model.nvlinks() > 0)?;
        if link >= card.model.nvlinks() {
            return Err(INVALID_ARGUMENT);
        }
        give(active, (link > 0 || !card.has(Kind::NvlinkDown {})).into())
    }

    fn nvmlDeviceGetPowerManagementDefaultLimit(handle: usize, milliwatts: Out<'_, u32>) {
        give(milliwatts, 1000 * card(handle)?.0.model.tdp_w)
    }

    fn nvmlDeviceGetComputeMode(handle: usize, mode: Out<'_, u32>) {
        give(mode, if card(handle)?.0.has(Kind::ExclusiveMode {}) { 3 } else { 0 })
    }
}
