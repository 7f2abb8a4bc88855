//! Gives each Xid and each CUDA error its finding code.
//!
//! The causes, actions and components that are compared here are the columns of the tables in
//! `proto/data`.

use fleet_proto::Clue;
use fleet_proto::tables::{self, CudaError, Xid};

use crate::{Code, Component};

/// The Xids of a faulting kernel, which decide nothing alone whatever their usual cause.
const KERNEL_FAULT_XIDS: [u32; 3] = [13, 31, 43];
/// The Xids by which one of a card's microcontrollers says that it has failed or halted.
const FIRMWARE_HALT_XIDS: [u32; 3] = [59, 61, 62];
/// Parts of the names of the errors that a faulting kernel gives.
const KERNEL_FAULT_ERRORS: [&str; 7] = [
    "illegal",
    "misalignedaddress",
    "addressspace",
    "launchfail",
    "invalidpc",
    "hardwarestack",
    "contained",
];
/// Parts of the names of the errors that a process gets when it, or a peer, is shutting down.
const SHUTDOWN_ERRORS: [&str; 4] = ["unloading", "deinitialized", "ncclremote", "notready"];

/// Whether the clue is the driver's record of a fault in a kernel.
pub(super) fn is_kernel_fault_xid(clue: &Clue) -> bool {
    clue.xid()
        .is_some_and(|number| KERNEL_FAULT_XIDS.contains(&number))
}

pub(super) fn is_firmware_halt_xid(clue: &Clue) -> bool {
    clue.xid()
        .is_some_and(|number| FIRMWARE_HALT_XIDS.contains(&number))
}

/// `severity` is "Fatal" or "Nonfatal", which Blackwell's link errors say of themselves.
pub(super) fn code_of_xid(number: u32, severity: Option<&str>) -> Code {
    let is_fatal = severity.map(|severity| !severity.to_lowercase().starts_with("non"));
    match (number, is_fatal) {
        _ if KERNEL_FAULT_XIDS.contains(&number) => Code::GpuFault,
        (79, _) => Code::CardLost,
        (64, _) => Code::RowRemapFailed,
        (63, _) => Code::MemoryRepairPending,
        (48 | 94 | 95 | 140 | 171 | 172, _) => Code::EccUncorrected,
        (54, _) => Code::CardPowerMissing,
        (154, _) => Code::CardNeedsReset,
        (144..=150, Some(true)) => Code::NvlinkFailed,
        (144..=150, Some(false)) => Code::XidNotice,
        _ => tables::xid(number).map_or(Code::XidUnexplained, code_by_usual_cause),
    }
}

fn code_by_usual_cause(xid: &Xid) -> Code {
    match xid.usual_cause.as_str() {
        "info" => Code::XidNotice,
        "hardware" if xid.action == "none" => Code::XidNotice,
        "hardware" if xid.component == "nvlink" => Code::NvlinkFailed,
        "hardware" => Code::XidHardware,
        "environment" => Code::XidSetup,
        "consequence" => Code::ChannelCleanup,
        _ => Code::XidUnexplained,
    }
}

/// Whether the card stays unusable after this Xid, until it is reset or the node is rebooted.
pub(super) fn lasts_until_reset(xid: &Xid) -> bool {
    let is_of_firmware = matches!(xid.component.as_str(), "gsp" | "firmware");
    xid.action == "reboot" || (xid.action == "reset-gpu" && is_of_firmware)
}

/// The part that an Xid is about, where reports have a name for that.
pub(super) fn component_of(xid: &Xid) -> Option<Component> {
    match xid.component.as_str() {
        "memory" => Some(Component::Memory),
        "pcie" => Some(Component::Pcie),
        _ => None,
    }
}

/// An error's name in lower case and without underscores, which is the same in every API.
struct ErrorName(String);

impl ErrorName {
    fn has(&self, part: &str) -> bool {
        self.0.contains(part)
    }

    fn has_any(&self, parts: &[&str]) -> bool {
        parts.iter().any(|part| self.has(part))
    }
}

pub(super) fn code_of_cuda_error(error: &CudaError) -> Code {
    let name = ErrorName(error.name.to_lowercase().replace('_', ""));
    let is_of_library = !error.api.starts_with("runtime") && error.api != "driver";
    if let Some(code) = code_by_name_alone(&name, is_of_library) {
        return code;
    }
    match error.usual_cause.as_str() {
        "hardware" if name.has("nvlink") => Code::NvlinkFailed,
        "hardware" => Code::EccUncorrected,
        "capacity" if name.has("hostallocation") => Code::HostOutOfMemory,
        "capacity" if name.has_any(&["allocation", "outofmemory"]) => Code::GpuOutOfMemory,
        "capacity" => Code::CudaLimit,
        "environment" => code_of_setup_error(&name),
        "code" if name.has_any(&["invalidconfiguration", "outofresources", "toolarge"]) => {
            Code::BadLaunch
        }
        "code" => Code::CudaMisuse,
        _ => Code::LibraryCallFailed,
    }
}

/// The code of an error whose usual cause says too little, or too much.
fn code_by_name_alone(name: &ErrorName, is_of_library: bool) -> Option<Code> {
    // These follow an earlier fault or a full card as often as they mean what they say.
    let is_unreliable = name.has("invalidptx")
        || (is_of_library && name.has_any(&["allocfailed", "notinitialized", "ncclsystem"]));
    if name.has("errorassert") {
        Some(Code::DeviceAssertion)
    } else if name.has("nccltimeout") {
        Some(Code::CollectiveTimeout)
    } else if name.has("launchtimeout") {
        Some(Code::WatchdogTimeout)
    } else if name.has_any(&KERNEL_FAULT_ERRORS) && !name.has("illegalstate") {
        Some(Code::GpuFault)
    } else if name.has_any(&SHUTDOWN_ERRORS) && !name.has("systemnotready") {
        Some(Code::PeerWentAway)
    } else if is_unreliable {
        Some(Code::LibraryCallFailed)
    } else {
        None
    }
}

fn code_of_setup_error(name: &ErrorName) -> Code {
    if name.has_any(&[
        "nokernelimage",
        "nobinary",
        "invaliddevicefunction",
        "archmismatch",
    ]) {
        Code::ToolkitOlderThanCard
    } else if name.has_any(&["insufficientdriver", "unsupportedptx", "newerdriver"]) {
        Code::DriverOlderThanToolkit
    } else if name.has("nodevice") {
        Code::NoGpuVisible
    } else if name.has("systemnotready") {
        Code::FabricManagerDown
    } else {
        Code::CudaSetup
    }
}
