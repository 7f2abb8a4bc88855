//! The calls of NVML that its wrapper lacks, or makes in a way that some drivers refuse.
#![allow(unsafe_code, reason = "the NVML boundary")]

use std::sync::LazyLock;

use libloading::Library;
use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings as raw;

const SUCCESS: u32 = 0;
const MAX_PROCESSES: usize = 1024;
/// The scope that sums a field over all of a card's NVLinks.
pub const ALL_LINKS: u32 = u32::MAX;

type ListProcesses =
    unsafe extern "C" fn(raw::nvmlDevice_t, *mut u32, *mut raw::nvmlProcessInfo_v1_t) -> u32;

/// The library that is loaded already, for a call that is newer than the bindings.
// SAFETY: loading it a second time runs none of its code.
static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new("libnvidia-ml.so.1") }.ok());

/// NVML's answer for one field.
#[derive(Debug)]
pub struct Field {
    /// NVML's return code for this field, which is 0 for success.
    pub status: u32,
    /// NVML's number for the type of the value.
    pub value_type: u32,
    /// The value, if the query succeeded and gave a whole number.
    pub value: Option<i128>,
}

/// What a fabric says of a card, in NVML's numbers.
#[derive(Debug)]
pub struct FabricInfo {
    /// How far the card has come in registering with Fabric Manager.
    pub state: u8,
    /// The return code of that registration, which is 0 for success.
    pub status: u32,
    /// Flags for the fabric's health. They are all 0 where the driver gives none.
    pub health_mask: u32,
}

/// What a versioned structure has in its first word: its version, and its size.
fn version_of<T>(version: u32) -> u32 {
    version << 24 | size_of::<T>() as u32
}

/// Reads fields, each given as its id and its scope. The wrapper has no scopes, and refuses
/// signed fields.
pub fn fields(device: &Device<'_>, wanted: impl IntoIterator<Item = (u32, u32)>) -> Vec<Field> {
    let Ok(get) = &device.nvml().lib().nvmlDeviceGetFieldValues else {
        return Vec::new();
    };
    // SAFETY: a field is plain data, for which zeros are valid.
    let request = |(id, scope)| raw::nvmlFieldValue_t {
        fieldId: id,
        scopeId: scope,
        ..unsafe { std::mem::zeroed() }
    };
    let mut fields: Vec<_> = wanted.into_iter().map(request).collect();
    // SAFETY: the handle is live, and NVML is told how many fields there are.
    let status = unsafe { get(device.handle(), fields.len() as i32, fields.as_mut_ptr()) };
    let answer = |field: &raw::nvmlFieldValue_t| {
        let status = if status == SUCCESS {
            field.nvmlReturn
        } else {
            status
        };
        let value = match status {
            SUCCESS => whole_number(field),
            _ => None,
        };
        Field {
            status,
            value_type: field.valueType,
            value,
        }
    };
    fields.iter().map(answer).collect()
}

fn whole_number(field: &raw::nvmlFieldValue_t) -> Option<i128> {
    // SAFETY: every member is plain data, and the type says which of them holds the value.
    unsafe {
        match field.valueType {
            raw::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT => Some(field.value.uiVal.into()),
            raw::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG => Some(field.value.ulVal.into()),
            raw::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG => {
                Some(field.value.ullVal.into())
            }
            raw::nvmlValueType_enum_NVML_VALUE_TYPE_SIGNED_LONG_LONG => {
                Some(field.value.sllVal.into())
            }
            raw::nvmlValueType_enum_NVML_VALUE_TYPE_SIGNED_INT => Some(field.value.siVal.into()),
            raw::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_SHORT => {
                Some(field.value.usVal.into())
            }
            _ => None,
        }
    }
}

/// Reads a field that holds degrees. It may be below zero, whichever type the driver calls it.
pub(super) fn degrees(device: &Device<'_>, id: u32) -> Option<i32> {
    Some(fields(device, [(id, 0)]).first()?.value? as i32)
}

/// The processes that compute on a card.
pub(super) fn compute_processes(device: &Device<'_>) -> Option<Vec<raw::nvmlProcessInfo_v1_t>> {
    let list = &device.nvml().lib().nvmlDeviceGetComputeRunningProcesses;
    processes(device, list.as_ref().ok()?)
}

/// The processes that draw on a card.
pub(super) fn graphics_processes(device: &Device<'_>) -> Option<Vec<raw::nvmlProcessInfo_v1_t>> {
    let list = &device.nvml().lib().nvmlDeviceGetGraphicsRunningProcesses;
    processes(device, list.as_ref().ok()?)
}

/// `list` is the first version of a call. Driver 470 lacks the third, and 535 changed the size of
/// its entries.
fn processes(device: &Device<'_>, list: &ListProcesses) -> Option<Vec<raw::nvmlProcessInfo_v1_t>> {
    let mut entries = vec![
        raw::nvmlProcessInfo_v1_t {
            pid: 0,
            usedGpuMemory: 0
        };
        MAX_PROCESSES
    ];
    let mut count = MAX_PROCESSES as u32;
    // SAFETY: the handle is live, and the buffer holds `count` entries.
    let status = unsafe { list(device.handle(), &mut count, entries.as_mut_ptr()) };
    entries.truncate(count as usize);
    (status == SUCCESS).then_some(entries)
}

/// The card's memory in bytes. The wrapper uses a version of this call that driver 470 lacks.
pub(super) fn memory(device: &Device<'_>) -> Option<raw::nvmlMemory_t> {
    let get = device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref().ok()?;
    let mut memory = raw::nvmlMemory_t {
        total: 0,
        free: 0,
        used: 0,
    };
    // SAFETY: the handle is live, and the result has the type in nvml.h.
    let status = unsafe { get(device.handle(), &mut memory) };
    (status == SUCCESS).then_some(memory)
}

/// T.Limit: the degrees left until the driver throttles. Drivers before 570 lack the call.
pub fn margin(device: &Device<'_>) -> Option<i32> {
    let get = device
        .nvml()
        .lib()
        .nvmlDeviceGetMarginTemperature
        .as_ref()
        .ok()?;
    let version = version_of::<raw::nvmlMarginTemperature_t>(1);
    let mut margin = raw::nvmlMarginTemperature_t {
        version,
        marginTemperature: 0,
    };
    // SAFETY: the handle is live, and the result states its own version and size.
    let status = unsafe { get(device.handle(), &mut margin) };
    (status == SUCCESS).then_some(margin.marginTemperature)
}

/// Whether the card's SRAM has had more errors than NVIDIA allows. The driver tells only root.
pub fn sram_threshold_exceeded(device: &Device<'_>) -> Option<bool> {
    let get = device
        .nvml()
        .lib()
        .nvmlDeviceGetSramEccErrorStatus
        .as_ref()
        .ok()?;
    let version = version_of::<raw::nvmlEccSramErrorStatus_t>(1);
    // SAFETY: the handle is live, and the result is plain data that states its version and size.
    unsafe {
        let mut status = raw::nvmlEccSramErrorStatus_t {
            version,
            ..std::mem::zeroed()
        };
        (get(device.handle(), &mut status) == SUCCESS).then_some(status.bThresholdExceeded != 0)
    }
}

/// Whether a memory channel or a TPC waits for a reset to be replaced by a spare.
pub fn part_repair_pending(device: &Device<'_>) -> Option<bool> {
    let get = device
        .nvml()
        .lib()
        .nvmlDeviceGetRepairStatus
        .as_ref()
        .ok()?;
    let version = version_of::<raw::nvmlRepairStatus_v1_t>(1);
    let mut repair = raw::nvmlRepairStatus_v1_t {
        version,
        bChannelRepairPending: 0,
        bTpcRepairPending: 0,
    };
    // SAFETY: the handle is live, and the result states its own version and size.
    let status = unsafe { get(device.handle(), &mut repair) };
    (status == SUCCESS)
        .then_some(repair.bChannelRepairPending != 0 || repair.bTpcRepairPending != 0)
}

/// Whether the card has found bad memory that it cannot replace.
pub fn unrepairable_memory(device: &Device<'_>) -> Option<bool> {
    type Get = unsafe extern "C" fn(raw::nvmlDevice_t, *mut [u32; 2]) -> u32;
    let library = LIBRARY.as_ref()?;
    // In nvml.h the result is the flag alone, and in DCGM's copy a version comes before it. Zero is
    // no version, so a driver with that second layout refuses the call.
    let mut words = [0; 2];
    // SAFETY: the handle is live, and the result has room for either layout.
    let status = unsafe {
        let get = library.get::<Get>("nvmlDeviceGetUnrepairableMemoryFlag_v1");
        get.ok()?(device.handle(), &mut words)
    };
    let [flag, _] = words;
    (status == SUCCESS && flag <= 1).then_some(flag == 1)
}

/// Whether a chip-to-chip link makes the card's memory part of the host's, as on a GH200.
pub fn has_c2c_link(device: &Device<'_>) -> bool {
    let Ok(get) = &device.nvml().lib().nvmlDeviceGetC2cModeInfoV else {
        return false;
    };
    let mut mode = raw::nvmlC2cModeInfo_v1_t { isC2cEnabled: 0 };
    // SAFETY: the handle is live, and the result has the type in nvml.h.
    let status = unsafe { get(device.handle(), &mut mode) };
    status == SUCCESS && mode.isC2cEnabled != 0
}

/// The card's place in an NVSwitch fabric.
pub fn fabric(device: &Device<'_>) -> Option<FabricInfo> {
    fabric_with_health(device).or_else(|| fabric_without_health(device))
}

fn fabric_with_health(device: &Device<'_>) -> Option<FabricInfo> {
    let library = device.nvml().lib();
    let get = library.nvmlDeviceGetGpuFabricInfoV.as_ref().ok()?;
    let version = version_of::<raw::nvmlGpuFabricInfo_v2_t>(2);
    // SAFETY: the handle is live, and the result is plain data. It is the third version of the
    // structure, which begins as the second does, and the second is the one that is stated.
    unsafe {
        let mut info = raw::nvmlGpuFabricInfoV_t {
            version,
            ..std::mem::zeroed()
        };
        let status = get(device.handle(), &mut info);
        (status == SUCCESS).then_some(FabricInfo {
            state: info.state,
            status: info.status,
            health_mask: info.healthMask,
        })
    }
}

/// The only call that driver 535 has.
fn fabric_without_health(device: &Device<'_>) -> Option<FabricInfo> {
    let library = device.nvml().lib();
    let get = library.nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    // SAFETY: the handle is live, and the result is plain data, for which zeros are valid.
    unsafe {
        let mut info: raw::nvmlGpuFabricInfo_t = std::mem::zeroed();
        let status = get(device.handle(), &mut info);
        (status == SUCCESS).then_some(FabricInfo {
            state: info.state,
            status: info.status,
            health_mask: 0,
        })
    }
}
