//! What a card says of its own errors and links. A query that it lacks gives `None`, never zero.

use fleet_proto::{Fabric, Health, IDLE};
use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::field_id::*;

use super::nvml_raw::{self, ALL_LINKS, FabricInfo};

/// A B300 has this many places for links, and answers for half of them.
const MAX_NVLINKS: u32 = 36;
/// The state of a link that sleeps to save power.
const NVLINK_ASLEEP: i128 = 2;
/// Blackwell is the first architecture with NVLink 5, which has counters of its own.
const BLACKWELL_MAJOR_VERSION: i32 = 10;

/// The CRC errors up to NVLink 4, after which a link retries by itself.
const NVLINK_CRC_ERRORS: [u32; 2] = [
    NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
];
/// The replays and recoveries up to NVLink 4.
const NVLINK_ERRORS: [u32; 2] = [
    NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
];
/// The counters of NVLink 5 in which DCGM allows no rise. The one for packets that arrived already
/// marked as bad is left out.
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

/// The sum of those fields that the card has. If one fails for another reason there is no sum,
/// because its coming back would look like a rise.
fn sum(device: &Device<'_>, ids: &[u32], scope: u32) -> Option<u64> {
    const INVALID_ARGUMENT: u32 = 2;
    const NOT_SUPPORTED: u32 = 3;
    let mut total = None;
    for field in nvml_raw::fields(device, ids.iter().map(|&id| (id, scope))) {
        if !matches!(field.status, INVALID_ARGUMENT | NOT_SUPPORTED) {
            let count: u64 = field.value?.try_into().ok()?;
            total = Some(count.saturating_add(total.unwrap_or(0)));
        }
    }
    total
}

/// How many NVLinks are up, if the card answers for any. A link that sleeps counts as up.
fn nvlinks_active(device: &Device<'_>) -> Option<u32> {
    let is_asleep = |link| {
        let state = nvml_raw::fields(device, [(NVML_FI_DEV_NVLINK_GET_STATE, link)]);
        state
            .first()
            .is_some_and(|field| field.value == Some(NVLINK_ASLEEP))
    };
    let mut links_up = None;
    for link in 0..MAX_NVLINKS {
        if let Ok(is_active) = device.link_wrapper_for(link).is_active() {
            *links_up.get_or_insert(0) += u32::from(is_active || is_asleep(link));
        }
    }
    links_up
}

/// Judges a card's place in its fabric, as DCGM does.
fn fabric(info: FabricInfo) -> Fabric {
    const STATE_NOT_SUPPORTED: u8 = 0;
    const STATE_COMPLETED: u8 = 3;
    // The mask begins with four flags of two bits each, in which 1 is true and 2 is false.
    const FLAG_SHIFTS: [u32; 4] = [0, 2, 4, 6];
    const FLAG_TRUE: u32 = 1;
    // The four bits after those are 0 if they are not supported, 1 if all is well, or a mistake.
    const CONFIGURATION_SHIFT: u32 = 8;
    const CONFIGURATION_CORRECT: u32 = 1;

    let is_set = |shift: u32| (info.health_mask >> shift) & 0b11 == FLAG_TRUE;
    let configuration = (info.health_mask >> CONFIGURATION_SHIFT) & 0b1111;
    if info.state == STATE_NOT_SUPPORTED {
        Fabric::None
    } else if info.state != STATE_COMPLETED || info.status != 0 {
        Fabric::NotJoined
    } else if configuration > CONFIGURATION_CORRECT {
        Fabric::Misconfigured
    } else if FLAG_SHIFTS.into_iter().any(is_set) {
        Fabric::Degraded
    } else {
        Fabric::Healthy
    }
}

/// Reads all of a card's counters and flags.
pub fn read(device: &Device<'_>) -> Health {
    let count = |ids: &[u32]| sum(device, ids, 0);
    let is_loaded = device
        .current_throttle_reasons()
        .is_ok_and(|reasons| reasons.bits() & IDLE == 0);
    // An idle card narrows and slows its PCIe link, which is no fault.
    let under_load = |value: Option<u32>| if is_loaded { value } else { None };
    let has_nvlink_5 = device
        .cuda_compute_capability()
        .is_ok_and(|capability| capability.major >= BLACKWELL_MAJOR_VERSION);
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
        pcie_width: under_load(device.current_pcie_link_width().ok()),
        pcie_generation: under_load(device.current_pcie_link_gen().ok()),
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
