//! What NVML says of a card's memory errors, links and settings.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::{
    nvmlEccSramErrorStatus_t, nvmlGpuFabricInfo_t, nvmlGpuFabricInfo_v2_t, nvmlRepairStatus_v1_t,
};

use super::nvml::{
    INVALID_ARGUMENT, NOT_SUPPORTED, card, check_version, give, only_if, since, spec_of,
};
use super::{Out, Status, export, require};
use crate::CardState;
use crate::card::CardSpec;
use crate::fault::Kind;
use crate::profile::{COMPUTE_MODE_EXCLUSIVE, FABRIC_NOT_STARTED, Fabric};

/// The scope that sums a field over every link.
const ALL_LINKS: u32 = u32::MAX;

/// The value of one of NVML's counters, or `None` if the card lacks it.
pub fn counter(card: &CardSpec, state: &CardState, field: u32, scope: u32) -> Option<u64> {
    if let Some(count) = nvlink_counter(card, state, field, scope) {
        return Some(count);
    }
    let at_rest = card.profile.counters.get(&field)?;
    Some(at_rest.saturating_add(added_by_faults(card, state, field)))
}

/// How far a counter has risen that rises so fast under load.
fn risen_under_load(state: &CardState, a_second: f64) -> u64 {
    (a_second * state.loaded_ms as f64 / 1000.0) as u64
}

/// NVLink 5, which came with Blackwell, has other counters than the generations before it.
fn nvlink_counter(card: &CardSpec, state: &CardState, field: u32, scope: u32) -> Option<u64> {
    if card.model.nvlinks() == 0 {
        return None;
    }
    let planted = card.find(|fault| match fault {
        Kind::NvlinkErrors { a_second } => Some(risen_under_load(state, a_second)),
        _ => None,
    });
    let errors = planted.unwrap_or(0);

    let has_nvlink_5 = card.model.target() >= 100;
    if has_nvlink_5 {
        match field {
            // The bad link is not the first, so only a caller that asks for all of them sees it.
            NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS if scope == ALL_LINKS => Some(errors),
            NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS
            | NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS
            | NVML_FI_DEV_NVLINK_COUNT_MALFORMED_PACKET_ERRORS
                ..=NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS => Some(0),
            _ => None,
        }
    } else {
        match field {
            NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL => Some(errors),
            NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL
            | NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL
            | NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL => Some(0),
            _ => None,
        }
    }
}

fn added_by_faults(card: &CardSpec, state: &CardState, field: u32) -> u64 {
    let planted = |fault| match (field, fault) {
        (NVML_FI_DEV_RETIRED_SBE, Kind::RetiredPages { pages }) => Some(pages),
        (NVML_FI_DEV_REMAPPED_FAILURE, Kind::RemapFailed {}) => Some(1),
        (NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, Kind::RecoveryAction { action }) => Some(action),
        (NVML_FI_DEV_PCIE_REPLAY_COUNTER, Kind::PcieReplays { a_second }) => {
            Some(risen_under_load(state, a_second))
        }
        _ => None,
    };
    match field {
        NVML_FI_DEV_ECC_SBE_VOL_TOTAL => state.ecc_corrected,
        NVML_FI_DEV_ECC_DBE_VOL_TOTAL => state.ecc_uncorrected,
        // Every uncorrected error is in the same word, so there is one page or row to repair.
        NVML_FI_DEV_RETIRED_DBE
        | NVML_FI_DEV_RETIRED_PENDING
        | NVML_FI_DEV_REMAPPED_UNC
        | NVML_FI_DEV_REMAPPED_PENDING => state.ecc_uncorrected.min(1),
        _ => card.find(planted).unwrap_or(0),
    }
}

fn fabric(handle: usize) -> Status<Fabric> {
    // The first two bits of the mask say whether the bandwidth is degraded.
    const BANDWIDTH_BITS: u32 = 0b11;
    const DEGRADED: u32 = 0b01;
    let card = spec_of(handle)?;
    let mut fabric = card.profile.fabric.ok_or(NOT_SUPPORTED)?;
    if card.has(Kind::FabricManagerDown {}) {
        fabric.state = FABRIC_NOT_STARTED;
    } else if card.has(Kind::FabricDegraded {}) {
        fabric.health_mask = (fabric.health_mask & !BANDWIDTH_BITS) | DEGRADED;
    }
    Ok(fabric)
}

export! {
    fn nvmlDeviceGetEccMode(handle: usize, current: Out<'_, u32>, pending: Out<'_, u32>) {
        let is_on = spec_of(handle)?.profile.ecc.ok_or(NOT_SUPPORTED)?.into();
        give(current, is_on)?;
        give(pending, is_on)
    }

    fn nvmlDeviceGetSramEccErrorStatus(
        handle: usize,
        status: Option<&mut nvmlEccSramErrorStatus_t>,
    ) {
        let card = spec_of(handle)?;
        let status = status.ok_or(INVALID_ARGUMENT)?;
        let is_exceeded = card.profile.sram_threshold_exceeded.ok_or(NOT_SUPPORTED)?;
        check_version::<nvmlEccSramErrorStatus_t>(status.version, 1)?;
        status.bThresholdExceeded = (is_exceeded || card.has(Kind::SramThreshold {})).into();
        Ok(())
    }

    fn nvmlDeviceGetRepairStatus(handle: usize, status: Option<&mut nvmlRepairStatus_v1_t>) {
        let card = spec_of(handle)?;
        let status = status.ok_or(INVALID_ARGUMENT)?;
        let is_pending = card.profile.part_repair_pending.ok_or(NOT_SUPPORTED)?;
        check_version::<nvmlRepairStatus_v1_t>(status.version, 1)?;
        status.bChannelRepairPending = 0;
        status.bTpcRepairPending = (is_pending || card.has(Kind::PartRepairPending {})).into();
        Ok(())
    }

    fn nvmlDeviceGetUnrepairableMemoryFlag_v1(handle: usize, flag: Out<'_, u32>) {
        let card = spec_of(handle)?;
        let at_rest = card.profile.unrepairable_memory.ok_or(NOT_SUPPORTED)?;
        give(flag, (at_rest || card.has(Kind::UnrepairableMemory {})).into())
    }

    fn nvmlDeviceGetGpuFabricInfo(handle: usize, info: Out<'_, nvmlGpuFabricInfo_t>) {
        since(525)?;
        let Fabric { state, status, .. } = fabric(handle)?;
        give(info, nvmlGpuFabricInfo_t { clusterUuid: [0; 16], status, cliqueId: 0, state })
    }

    fn nvmlDeviceGetGpuFabricInfoV(handle: usize, info: Option<&mut nvmlGpuFabricInfo_v2_t>) {
        since(550)?;
        let info = info.ok_or(INVALID_ARGUMENT)?;
        check_version::<nvmlGpuFabricInfo_v2_t>(info.version, 2)?;
        let fabric = fabric(handle)?;
        info.state = fabric.state;
        info.status = fabric.status;
        info.healthMask = fabric.health_mask;
        Ok(())
    }

    fn nvmlDeviceGetMaxPcieLinkWidth(handle: usize, lanes: Out<'_, u32>) {
        give(lanes, spec_of(handle)?.profile.pcie_max_width)
    }

    fn nvmlDeviceGetMaxPcieLinkGeneration(handle: usize, generation: Out<'_, u32>) {
        give(generation, spec_of(handle)?.profile.pcie_generation)
    }

    fn nvmlDeviceGetCurrPcieLinkWidth(handle: usize, lanes: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        give(lanes, if state.loaded() { card.lanes() } else { card.wired_lanes() })
    }

    fn nvmlDeviceGetCurrPcieLinkGeneration(handle: usize, generation: Out<'_, u32>) {
        let (card, state) = card(handle)?;
        give(generation, if state.loaded() { card.profile.pcie_generation } else { 1 })
    }

    fn nvmlDeviceGetNvLinkState(handle: usize, link: u32, active: Out<'_, u32>) {
        let card = spec_of(handle)?;
        only_if(card.model.nvlinks() > 0)?;
        require(link < card.model.nvlinks(), INVALID_ARGUMENT)?;
        // The links that are down are the first ones.
        let down = card.model.nvlinks() - card.nvlinks_up();
        give(active, (link >= down).into())
    }

    fn nvmlDeviceGetComputeMode(handle: usize, mode: Out<'_, u32>) {
        let card = spec_of(handle)?;
        let is_exclusive = card.has(Kind::ExclusiveMode {});
        give(mode, if is_exclusive { COMPUTE_MODE_EXCLUSIVE } else { card.profile.compute_mode })
    }
}
