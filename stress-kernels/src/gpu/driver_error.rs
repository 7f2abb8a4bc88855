//! What a CUDA error means for a task. It never says whose fault a crash is.

use fleet_proto::Ending;
use fleet_proto::ending::Kind;

// The names are those of cuda.h, without `CUDA_ERROR_`.
/// The card has no room for an allocation.
pub(super) const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
const STUB_LIBRARY: u32 = 34;
const INSUFFICIENT_DRIVER: u32 = 35;
const DEVICE_UNAVAILABLE: u32 = 46;
/// CUDA shows no card at all.
pub(super) const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const NO_BINARY_FOR_GPU: u32 = 209;
const ECC_UNCORRECTABLE: u32 = 214;
const INVALID_PTX: u32 = 218;
const NVLINK_UNCORRECTABLE: u32 = 220;
const JIT_COMPILER_NOT_FOUND: u32 = 221;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
const JIT_COMPILATION_DISABLED: u32 = 223;
const CONTAINED: u32 = 226;
const OPERATING_SYSTEM: u32 = 304;
const ILLEGAL_ADDRESS: u32 = 700;
const LAUNCH_TIMEOUT: u32 = 702;
const HARDWARE_STACK_ERROR: u32 = 714;
const LAUNCH_FAILED: u32 = 719;
const TENSOR_MEMORY_LEAK: u32 = 721;
const SYSTEM_NOT_READY: u32 = 802;
const SYSTEM_DRIVER_MISMATCH: u32 = 803;
const COMPAT_NOT_SUPPORTED_ON_DEVICE: u32 = 804;
const UNKNOWN: u32 = 999;

/// How a task ends when this call of the driver gives this error, and what the user can do.
pub(super) fn explain(call: &str, code: u32, name: &str) -> Ending {
    let (kind, remedy) = match code {
        OUT_OF_MEMORY => (Kind::Busy, ""),
        DEVICE_UNAVAILABLE => (
            Kind::Busy,
            "If it is idle, check its compute mode with `nvidia-smi -q -d COMPUTE`.",
        ),
        STUB_LIBRARY => (
            Kind::Setup,
            "Take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH.",
        ),
        NOT_INITIALIZED | NO_DEVICE | INVALID_DEVICE | OPERATING_SYSTEM => (
            Kind::Setup,
            "Check that the agent may open /dev/nvidia*, /dev/nvidia-uvm included.",
        ),
        INSUFFICIENT_DRIVER | UNSUPPORTED_PTX_VERSION => {
            (Kind::Setup, "Install driver 470 or later.")
        }
        NO_BINARY_FOR_GPU | INVALID_PTX => (
            Kind::Setup,
            "The kernels need a Maxwell card or later, and driver 470 or later.",
        ),
        JIT_COMPILER_NOT_FOUND | JIT_COMPILATION_DISABLED => (
            Kind::Setup,
            "Install the driver's libnvidia-ptxjitcompiler, and unset CUDA_DISABLE_PTX_JIT.",
        ),
        SYSTEM_NOT_READY => (
            Kind::Setup,
            "Start nvidia-fabricmanager, in the driver's version.",
        ),
        SYSTEM_DRIVER_MISMATCH | COMPAT_NOT_SUPPORTED_ON_DEVICE => (
            Kind::Setup,
            "Make the driver's libraries match its kernel module, and reboot.",
        ),
        // Before there is a context, an unknown error is most often a missing nvidia-uvm module.
        UNKNOWN if call == "cuInit" => (Kind::Setup, "Reload the nvidia-uvm module, or reboot."),
        ECC_UNCORRECTABLE
        | NVLINK_UNCORRECTABLE
        | CONTAINED
        | ILLEGAL_ADDRESS
        | LAUNCH_TIMEOUT
        | HARDWARE_STACK_ERROR..=LAUNCH_FAILED
        | TENSOR_MEMORY_LEAK
        | UNKNOWN => (Kind::Crashed, ""),
        _ => (Kind::ToolFailed, ""),
    };
    let detail = format!("{call} gave CUDA error {code} ({name})");
    Ending {
        cuda_error: Some(code),
        ..Ending::new(kind, detail).with_remedy(remedy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fault_under_load_is_a_crash() {
        let kind = |call, code| explain(call, code, "").kind();
        assert_eq!(kind("cuEventSynchronize", 700), Kind::Crashed);
        assert_eq!(kind("cuEventSynchronize", 999), Kind::Crashed);
        assert_eq!(kind("cuInit", 999), Kind::Setup);
        assert_eq!(kind("cuDevicePrimaryCtxRetain", 46), Kind::Busy);
        assert_eq!(kind("cuLaunchKernel", 1), Kind::ToolFailed);
        assert_eq!(kind("cuLaunchKernel", 12345), Kind::ToolFailed);
    }
}
