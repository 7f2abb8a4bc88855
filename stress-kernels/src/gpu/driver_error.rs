//! What a CUDA error means for a task. It never says whose fault a crash is.

use fleet_proto::Ending;
use fleet_proto::ending::Kind;

pub const OUT_OF_MEMORY: u32 = 2;

pub fn explain(call: &str, code: u32, name: &str) -> Ending {
    let (kind, remedy) = match code {
        OUT_OF_MEMORY => (Kind::Busy, ""),
        46 => (
            Kind::Busy,
            "If it is idle, check its compute mode with `nvidia-smi -q -d COMPUTE`.",
        ),
        34 => (
            Kind::Setup,
            "Take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH.",
        ),
        3 | 100 | 101 | 304 => (
            Kind::Setup,
            "Check that the agent may open /dev/nvidia*, /dev/nvidia-uvm included.",
        ),
        35 | 222 => (Kind::Setup, "Install driver 470 or later."),
        209 | 218 => (
            Kind::Setup,
            "The kernels need a Maxwell card or later, and driver 470 or later.",
        ),
        221 | 223 => (
            Kind::Setup,
            "Install the driver's libnvidia-ptxjitcompiler, and unset CUDA_DISABLE_PTX_JIT.",
        ),
        802 => (
            Kind::Setup,
            "Start nvidia-fabricmanager, in the driver's version.",
        ),
        803 | 804 => (
            Kind::Setup,
            "Make the driver's libraries match its kernel module, and reboot.",
        ),
        // Before there is a context, an unknown error is most often a missing nvidia-uvm module.
        999 if call == "cuInit" => (Kind::Setup, "Reload the nvidia-uvm module, or reboot."),
        214 | 220 | 226 | 700 | 702 | 714..=719 | 721 | 999 => (Kind::Crashed, ""),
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
