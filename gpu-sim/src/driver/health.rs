//! What NVML says of a card's memory errors, links and settings.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::{
    nvmlEccSramErrorStatus_t, nvmlGpuFabricInfo_t, nvmlGpuFabricInfo_v2_t, nvmlRepairStatus_v1_t,
};

use super::nvml::{
    ARGUMENT_VERSION_MISMATCH, INVALID_ARGUMENT, NOT_SUPPORTED, card, give, only_if, since,
};
use super::{Out, Status, export};
use crate::CardState;
use crate::fault::Kind;
use crate::node::CardSpec;
use crate::profile::Fabric;

/// The scope that sums a field over every link.
const ALL_LINKS: u32 = u32::MAX;

/// `None` for a field that the card lacks.
pub fn counter(card: &CardSpec, state: &CardState, field: u32, scope: u32) -> Option<u64> {
    let under_load = |rate: fn(Kind) -> Option<f64>| {
        (card.find(rate).unwrap_or(0.0) * state.loaded_ms as f64 / 1000.0) as u64
    };
    let link_errors = under_load(|it| {
        if let Kind::NvlinkErrors { a_second } = it {
            Some(a_second)
        } else {
            None
        }
    });
    let has_links = card.model.nvlinks() > 0;
    let has_nvlink_5 = card.model.target() >= 100;
    let added = match field {
        38 | 45 | 52 if has_links && !has_nvlink_5 => return Some(0),
        NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL if has_links && !has_nvlink_5 => {
            return Some(link_errors);
        }
        // The bad link is not the first, so only a caller that asks for all of them sees it.
        NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS
            if has_links && has_nvlink_5 && scope == ALL_LINKS =>
        {
            return Some(link_errors);
        }
        206..=215 | 219 | 221 if has_links && has_nvlink_5 => return Some(0),
        NVML_FI_DEV_ECC_SBE_VOL_TOTAL => state.ecc_corrected,
        NVML_FI_DEV_ECC_DBE_VOL_TOTAL => state.ecc_uncorrected,
        NVML_FI_DEV_RETIRED_SBE => card
            .find(|it| {
                if let Kind::RetiredPages { pages } = it {
                    Some(pages)
                } else {
                    None
                }
            })
            .unwrap_or(0),
        NVML_FI_DEV_RETIRED_DBE
        | NVML_FI_DEV_RETIRED_PENDING
        | NVML_FI_DEV_REMAPPED_UNC
        | NVML_FI_DEV_REMAPPED_PENDING => state.ecc_uncorrected.min(1),
        NVML_FI_DEV_REMAPPED_FAILURE => card.has(Kind::RemapFailed {}).into(),
        NVML_FI_DEV_PCIE_REPLAY_COUNTER => under_load(|it| {
            if let Kind::PcieReplays { a_second } = it {
                Some(a_second)
            } else {
                None
            }
        }),
        NVML_FI_DEV_GET_GPU_RECOVERY_ACTION => card
            .find(|it| {
                if let Kind::RecoveryAction { action } = it {
                    Some(action)
                } else {
                    None
                }
            })
            .unwrap_or(0),
        _ => 0,
    };
    Some(card.profile.counters.get(&field)?.saturating_add(added))
}

fn fabric(handle: usize) -> Status<Fabric> {
    const NOT_STARTED: u8 = 1;
    const DEGRADED_BANDWIDTH: u32 = 1;
    let (card, _) = card(handle)?;
    let sound = card.profile.fabric.ok_or(NOT_SUPPORTED)?;
    Ok(match () {
        () if card.has(Kind::FabricManagerDown {}) => Fabric {
            state: NOT_STARTED,
            ..sound
        },
        () if card.has(Kind::FabricDegraded {}) => Fabric {
            health_mask: sound.health_mask & !3 | DEGRADED_BANDWIDTH,
            ..sound
        },
        () => sound,
    })
}

/// A structure states its own version and size.
fn check_version<T>(stated: u32, version: u32) -> Status {
    if stated == version << 24 | size_of::<T>() as u32 {
        Ok(())
    } else {
        Err(ARGUMENT_VERSION_MISMATCH)
    }
}

export! {
    fn nvmlDeviceGetEccMode(handle: usize, current: Out<'_, u32>, pending: Out<'_, u32>) {
        let is_on = card(handle)?.0.profile.ecc.ok_or(NOT_SUPPORTED)?.into();
        give(current, is_on).and(give(pending, is_on))
    }

    fn nvmlDeviceGetSramEccErrorStatus(handle: usize, status: Option<&mut nvmlEccSramErrorStatus_t>) {
        let (card, _) = card(handle)?;
        let status = status.ok_or(INVALID_ARGUMENT)?;
        let is_exceeded = card.profile.sram_threshold_exceeded.ok_or(NOT_SUPPORTED)?;
        check_version::<nvmlEccSramErrorStatus_t>(status.version, 1)?;
        status.bThresholdExceeded = (is_exceeded || card.has(Kind::SramThreshold {})).into();
        Ok(())
    }

    fn nvmlDeviceGetRepairStatus(handle: usize, status: Option<&mut nvmlRepairStatus_v1_t>) {
        let (card, _) = card(handle)?;
        let status = status.ok_or(INVALID_ARGUMENT)?;
        let is_pending = card.profile.part_repair_pending.ok_or(NOT_SUPPORTED)?;
        check_version::<nvmlRepairStatus_v1_t>(status.version, 1)?;
        status.bChannelRepairPending = 0;
        status.bTpcRepairPending = (is_pending || card.has(Kind::PartRepairPending {})).into();
        Ok(())
    }

    fn nvmlDeviceGetUnrepairableMemoryFlag_v1(handle: usize, flag: Out<'_, u32>) {
        let (card, _) = card(handle)?;
        give(flag, (card.profile.unrepairable_memory.ok_or(NOT_SUPPORTED)? || card.has(Kind::UnrepairableMemory {})).into())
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
        Fabric { state: info.state, status: info.status, health_mask: info.healthMask } = fabric(handle)?;
        Ok(())
    }

    fn nvmlDeviceGetMaxPcieLinkWidth(handle: usize, lanes: Out<'_, u32>) {
        give(lanes, card(handle)?.0.profile.pcie_max_width)
    }

    fn nvmlDeviceGetMaxPcieLinkGeneration(handle: usize, generation: Out<'_, u32>) {
        give(generation, card(handle)?.0.profile.pcie_generation)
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
        let (card, _) = card(handle)?;
        only_if(card.model.nvlinks() > 0)?;
        if link >= card.model.nvlinks() {
            return Err(INVALID_ARGUMENT);
        }
        give(active, (link >= card.model.nvlinks() - card.nvlinks_up()).into())
    }

    fn nvmlDeviceGetComputeMode(handle: usize, mode: Out<'_, u32>) {
        let (card, _) = card(handle)?;
        give(mode, if card.has(Kind::ExclusiveMode {}) { 3 } else { card.profile.compute_mode })
    }
}
