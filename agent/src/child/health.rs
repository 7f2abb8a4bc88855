//! What a card says of its own errors and links. A query that it lacks gives nothing, never zero.

use fleet_proto::{Fabric, Health, IDLE};
use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::field_id::*;

use super::nvml_raw::{self, ALL_LINKS, FabricInfo};

/// A B300 has this many places for links, and answers for half of them.
const MOST_NVLINKS: u32 = 36;
const NVLINK_ASLEEP: i128 = 2;

/// Up to NVLink 4. A link retries after a CRC error by itself.
const NVLINK_CRC_ERRORS: [u32; 2] = [
    NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
];
const NVLINK_ERRORS: [u32; 2] = [
    NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
];
/// Those of Blackwell's counters that DCGM allows no rise of, but for the packets that arrived already marked as bad.
const NVLINK_5_ERRORS: [u32; 8] = [
    NVML_FI_DEV_NVLINK_COUNT_MALFORMED_PACKET_ERRORS,
    NVML_FI_DEV_NVLINK_COUNT_BUFFER_OVERRUN_ERRORS,
    NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
    NVML_FI_DEV_NVLINK_COUNT_RCV_GENERAL_ERRORS,
    NVML_FI_DEV_NVLINK_COUNT_LOCAL_LINK_INTEGRITY_ERRORS,
    NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
    NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS,
    NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS,
];

/// Of those fields that the card has. One that fails for another reason spoils the sum, or its return would be a rise.
fn sum(device: &Device<'_>, ids: &[u32], scope: u32) -> Option<u64> {
    const INVALID_ARGUMENT: u32 = 2;
    const NOT_SUPPORTED: u32 = 3;
    let fields = nvml_raw::fields(device, ids.iter().map(|&id| (id, scope)));
    let present = fields
        .iter()
        .filter(|field| ![INVALID_ARGUMENT, NOT_SUPPORTED].contains(&field.status));
    let counts: Option<Vec<u64>> = present.map(|field| field.value?.try_into().ok()).collect();
    counts?.into_iter().reduce(u64::saturating_add)
}

/// A link that sleeps to save power is up.
fn nvlinks_active(device: &Device<'_>) -> Option<u32> {
    let is_asleep = |link| {
        let state = nvml_raw::fields(device, [(NVML_FI_DEV_NVLINK_GET_STATE, link)]);
        state
            .first()
            .is_some_and(|field| field.value == Some(NVLINK_ASLEEP))
    };
    let is_up = |link| Some(device.link_wrapper_for(link).is_active().ok()? || is_asleep(link));
    (0..MOST_NVLINKS)
        .filter_map(is_up)
        .map(u32::from)
        .reduce(|up, more| up + more)
}

/// As DCGM reads it.
fn fabric(
    FabricInfo {
        state,
        status,
        health_mask,
    }: FabricInfo,
) -> Fabric {
    const NOT_SUPPORTED: u8 = 0;
    const COMPLETED: u8 = 3;
    // Four flags of two bits, in which 1 is true and 2 is false. Then four bits, where above 1 is a mistake.
    let has_flag = [0, 2, 4, 6]
        .into_iter()
        .any(|shift| health_mask >> shift & 3 == 1);
    let is_misconfigured = health_mask >> 8 & 15 > 1;
    match state {
        NOT_SUPPORTED => Fabric::None,
        _ if state != COMPLETED || status != 0 => Fabric::NotJoined,
        _ if is_misconfigured => Fabric::Misconfigured,
        _ if has_flag => Fabric::Degraded,
        _ => Fabric::Healthy,
    }
}

pub fn read(device: &Device<'_>) -> Health {
    let count = |ids: &[u32]| sum(device, ids, 0);
    let loaded = device
        .current_throttle_reasons()
        .is_ok_and(|reasons| reasons.bits() & IDLE == 0);
    let has_nvlink_5 = device
        .cuda_compute_capability()
        .is_ok_and(|capability| capability.major >= 10);
    Health {
        ecc_corrected: count(&[NVML_FI_DEV_ECC_SBE_VOL_TOTAL]),
        ecc_uncorrected: count(&[NVML_FI_DEV_ECC_DBE_VOL_TOTAL]),
        retired_pages: count(&[NVML_FI_DEV_RETIRED_SBE, NVML_FI_DEV_RETIRED_DBE]),
        remapped_rows: count(&[NVML_FI_DEV_REMAPPED_COR, NVML_FI_DEV_REMAPPED_UNC]),
        repair_pending: count(&[NVML_FI_DEV_RETIRED_PENDING, NVML_FI_DEV_REMAPPED_PENDING])
            .map(|flags| flags > 0),
        remap_failed: count(&[NVML_FI_DEV_REMAPPED_FAILURE]).map(|flag| flag > 0),
        sram_threshold_exceeded: nvml_raw::sram_threshold_exceeded(device),
        part_repair_pending: nvml_raw::part_repair_pending(device),
        unrepairable_memory: nvml_raw::unrepairable_memory(device),
        recovery_action: count(&[NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]).map(|action| action as u32),
        pcie_replays: count(&[NVML_FI_DEV_PCIE_REPLAY_COUNTER]),
        pcie_width: device.current_pcie_link_width().ok().filter(|_| loaded),
        pcie_generation: device.current_pcie_link_gen().ok().filter(|_| loaded),
        pcie_max_width: device.max_pcie_link_width().ok(),
        pcie_max_generation: device.max_pcie_link_gen().ok(),
        nvlinks_active: nvlinks_active(device),
        nvlink_crc_errors: count(&NVLINK_CRC_ERRORS),
        nvlink_errors: if has_nvlink_5 {
            sum(device, &NVLINK_5_ERRORS, ALL_LINKS)
        } else {
            count(&NVLINK_ERRORS)
        },
        fabric: nvml_raw::fabric(device).map(|info| fabric(info).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fabric_is_sound_when_its_flags_say_false_or_nothing() {
        let read = |state, status, health_mask| {
            fabric(FabricInfo {
                state,
                status,
                health_mask,
            })
        };
        assert_eq!(
            [read(3, 0, 0), read(3, 0, 0x1AA), read(0, 999, 0)],
            [Fabric::Healthy, Fabric::Healthy, Fabric::None]
        );
        assert_eq!([read(2, 0, 0), read(3, 999, 0x1AA)], [Fabric::NotJoined; 2]);
        assert_eq!(
            [read(3, 0, 0x1A9), read(3, 0, 0x19A)],
            [Fabric::Degraded; 2]
        );
        assert_eq!(read(3, 0, 0x5AA), Fabric::Misconfigured);
    }
}
