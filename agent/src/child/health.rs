//! What a card says of its own errors and links. A query that it lacks gives nothing, never zero.

use fleet_proto::{Health, IDLE};
use nvml_wrapper::Device;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper_sys::bindings::field_id::*;

const MOST_NVLINKS: u32 = 36;

pub fn read(device: &Device<'_>) -> Health {
    // The sum of those fields that the card has.
    let count = |fields: &[u32]| {
        let samples =
            device.field_values_for(&fields.iter().copied().map(FieldId).collect::<Vec<_>>()).ok()?;
        let number = |value| match value {
            SampleValue::U32(number) => Some(number.into()),
            SampleValue::U64(number) => Some(number),
            _ => None,
        };
        samples.into_iter().filter_map(|sample| number(sample.ok()?.value.ok()?)).reduce(u64::saturating_add)
    };
    let loaded = device.current_throttle_reasons().is_ok_and(|reasons| reasons.bits() & IDLE == 0);
    let links: Vec<_> =
        (0..MOST_NVLINKS).map_while(|link| device.link_wrapper_for(link).is_active().ok()).collect();
    Health {
        ecc_corrected: count(&[NVML_FI_DEV_ECC_SBE_VOL_TOTAL]),
        ecc_uncorrected: count(&[NVML_FI_DEV_ECC_DBE_VOL_TOTAL]),
        retired_pages: count(&[NVML_FI_DEV_RETIRED_SBE, NVML_FI_DEV_RETIRED_DBE]),
        remapped_rows: count(&[NVML_FI_DEV_REMAPPED_COR, NVML_FI_DEV_REMAPPED_UNC]),
        repair_pending: count(&[NVML_FI_DEV_RETIRED_PENDING, NVML_FI_DEV_REMAPPED_PENDING])
            .map(|flags| flags > 0),
        remap_failed: count(&[NVML_FI_DEV_REMAPPED_FAILURE]).map(|flag| flag > 0),
        sram_threshold_exceeded: super::nvml::sram_threshold_exceeded(device),
        pcie_replays: count(&[NVML_FI_DEV_PCIE_REPLAY_COUNTER]),
        pcie_width: device.current_pcie_link_width().ok().filter(|_| loaded),
        pcie_generation: device.current_pcie_link_gen().ok().filter(|_| loaded),
        pcie_max_width: device.max_pcie_link_width().ok(),
        nvlinks_active: (!links.is_empty()).then(|| links.iter().filter(|&&active| active).count() as u32),
        nvlink_crc_errors: count(&[
            NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
        ]),
        nvlink_errors: count(&[
            NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
        ]),
    }
}
