//! The codes for what network adapters, other makers' cards and Windows' driver log.

area! {
    log_drivers:

    /// An AMD card reported an uncorrectable error, or has too many bad pages.
    AmdUncorrected = entry("amd-uncorrected", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .in_logs(
            Weight::Cause,
            "Drain the node, keep the output of `amd-smi metric --ecc` and `amd-smi bad-pages`, \
             and reset the card. Have it replaced if this recurs.",
        );

    /// An AMD card recorded an error that has harmed no program.
    AmdCorrected = entry("amd-corrected", Cause::Hardware, Action::Retest)
        .component(Component::Device)
        .in_logs(Weight::Remark, "Watch whether the counts of `amd-smi metric --ecc` rise.");

    /// A kernel faulted on an AMD card. A bug, a ROCm release and a bad card all do that.
    AmdGpuFault = entry("amd-gpu-fault", Cause::Undetermined, Action::Retest)
        .properties(&[ExcludesNoNode, AboutGpu])
        .in_logs(
            Weight::Symptom,
            "Run it again with AMD_SERIALIZE_KERNEL=3 to find the kernel, and on another card to \
             see what the fault follows. Read `amd-smi metric --ecc` on the node.",
        );

    /// An AMD card stopped answering. A program, the driver and the card can each cause that.
    AmdGpuHung = entry("amd-gpu-hung", Cause::Undetermined, Action::Retest)
        .properties(&[AboutGpu])
        .in_logs(
            Weight::Symptom,
            "Run the same program on another card, and try another release of amdgpu and its \
             firmware. Read `amd-smi metric --ecc` on the node.",
        );

    /// The program or a ROCm library has no code for this AMD card.
    RocmNotBuiltForCard = entry("rocm-not-built-for-card", Cause::Environment, Action::FixSetup)
        .properties(&[AboutGpu])
        .in_logs(
            Weight::Cause,
            "Install a build for the gfx target that `rocminfo` shows, and check \
             HSA_OVERRIDE_GFX_VERSION.",
        );

    /// ROCm cannot use the card as the node or the container is set up.
    RocmSetup = entry("rocm-setup", Cause::Environment, Action::FixSetup)
        .properties(&[FailsAtStart, OftenSurvived])
        .in_logs(
            Weight::Cause,
            "Check that amdgpu and its firmware are loaded, that the job can open /dev/kfd and \
             /dev/dri, and that `rocminfo` lists the card.",
        );

    /// A network port of the node went down while it was in use, or its cable reported a fault.
    PortFailed = entry("port-failed", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "Drain the node, and check the port that the line names with ibstat and mlxlink. \
             Reseat or replace its cable, and read the switch's log. Then run `fleetctl burn-in \
             --nodes all --devices network --only NODE`. No GPU is at fault.",
        );

    /// A network adapter, or its firmware, has failed.
    AdapterFailed = entry("adapter-failed", Cause::Hardware, Action::Reboot)
        .component(Component::Network)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "Drain and power-cycle the node, and update the adapter's firmware. Then run \
             `fleetctl burn-in --nodes all --devices network --only NODE`. Replace the adapter \
             if this recurs. No GPU is at fault.",
        );

    /// A network adapter or its transceiver is too hot.
    AdapterOverheated = entry("adapter-overheated", Cause::Hardware, Action::FixCooling)
        .component(Component::Network)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "Read its temperature with mget_temp, and check the airflow over its slot. No GPU is \
             at fault.",
        );

    /// A network adapter does not accept its cable, or has too little power for it.
    CableRefused = entry("cable-refused", Cause::Environment, Action::FixSetup)
        .component(Component::Network)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "Use a cable that the adapter's firmware supports, and a slot that powers it.",
        );

    /// A network link went down long after the boot. A cable, a switch and an operator all do that.
    LinkWentDown = entry("link-went-down", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .in_logs(
            Weight::Symptom,
            "If that was not planned, check the port with ibstat and mlxlink, and read the \
             switch's log. Then run `fleetctl burn-in --nodes all --devices network --only \
             NODE`.",
        );

    /// The node's agent saw a network port lose its link again and again.
    PortFlapping = entry("port-flapping", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "Reseat or replace the port's cable, and read the switch's log. Then run `fleetctl \
             burn-in --nodes all --devices network --only NODE`. No GPU is at fault.",
        );

    /// The node's agent saw a network port lose its link and stay down, although it is switched
    /// on. Its cable and the other end can both do that.
    PortStayedDown = entry("port-stayed-down", Cause::Undetermined, Action::Diagnose)
        .component(Component::Network)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "Check the port's cable and its switch port. Then run `fleetctl burn-in --nodes all \
             --devices network --only NODE`.",
        );

    /// The node's agent saw a network port that was in use vanish, and its adapter leave the PCI
    /// bus.
    PortVanished = entry("port-vanished", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "If nobody removed the adapter, power-cycle the node and reseat the adapter. Then \
             run `fleetctl burn-in --nodes all --devices network --only NODE`. No GPU is at \
             fault.",
        );

    /// Ports of several nodes failed together. What they share, such as a switch, is likelier to be
    /// at fault than each of them.
    PortsFailedTogether = entry("ports-failed-together", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .properties(&[ExcludesNoNode])
        .in_logs(
            Weight::Symptom,
            "Find the switch that those nodes share with `iblinkinfo`, and read its log. Then \
             run `fleetctl burn-in --nodes NODE --devices network`.",
        );

    /// A network link was down. An unused port says so at each boot, but a link that keeps saying
    /// so is flapping.
    LinkWasDown = entry("link-was-down", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .in_logs(
            Weight::Remark,
            "If the port is in use, check it with ibstat and mlxlink, and run `fleetctl burn-in \
             --nodes all --devices network --only NODE`.",
        )
        .serious_from(3);

    /// A network adapter's slot states less power than the adapter may draw. Many sound servers do.
    AdapterPowerNotice = entry("adapter-power-notice", Cause::Environment, Action::CheckPower)
        .component(Component::Network)
        .in_logs(Weight::Remark, "Look at it only if one of the adapter's ports stays down.");

    /// NCCL could not set up multicast over the NVSwitches, which Fabric Manager provides.
    NvlinkMulticastFailed = entry("nvlink-multicast-failed", Cause::Environment, Action::FixSetup)
        .properties(&[AboutGpu])
        .in_logs(
            Weight::Cause,
            "Stop nvidia-fabricmanager, reset the node's cards, and start it again. Until then, \
             run with NCCL_NVLS_ENABLE=0.",
        );

    /// Fabric Manager found no NVSwitch to manage.
    NoNvswitchFound = entry("no-nvswitch-found", Cause::Environment, Action::FixSetup)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "On a node without NVSwitches, disable nvidia-fabricmanager. Otherwise check that \
             they are passed through, and from the B200 on that nvlsm is installed.",
        );

    /// Fabric Manager reported an error of no known kind.
    FabricTrouble = entry("fabric-trouble", Cause::Undetermined, Action::Retest)
        .component(Component::Interconnect)
        .in_logs(
            Weight::Vague,
            "Read the lines around it, give triage the node's kernel log, and check `nvidia-smi \
             nvlink --status`.",
        );

    /// Windows reset a card that had stopped answering. A long kernel, the driver and the card can
    /// each cause that.
    DisplayDriverReset = entry("display-driver-reset", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "If one program causes it, shorten its kernels or raise TdrDelay. Otherwise undo any \
             overclock, try another driver release, and check the card's power.",
        );

    /// Windows' display driver logged an error, which can come from a program, the driver or the
    /// card.
    DisplayDriverError = entry("display-driver-error", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "See whether it follows one program. If not, undo any overclock, try another driver \
             release, and check the card's power.",
        );

    /// DirectX or Vulkan lost its device, and does not say why.
    GraphicsDeviceLost = entry("graphics-device-lost", Cause::Undetermined, Action::Retest)
        .properties(&[ExcludesNoNode, AboutGpu])
        .in_logs(
            Weight::Symptom,
            "Give triage the kernel log, or Windows' System event log, from the same time.",
        );

    /// A PCIe device had an error, and nothing shows that it is a GPU or a cluster's adapter.
    OtherDeviceError = entry("other-device-error", Cause::Undetermined, Action::Retest)
        .in_logs(Weight::Remark, "Find the device with `lspci`, if it misbehaves.");

    /// The driver of a GPU or a network adapter reported trouble of no known kind.
    DriverTrouble = entry("driver-trouble", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Vague,
            "Read the lines around it, and see whether it recurs after a reboot and with another \
             driver release. To teach triage this message, use --rules.",
        );

    /// A GPU's runtime or a communication library reported trouble of no known kind.
    RuntimeTrouble = entry("runtime-trouble", Cause::Undetermined, Action::Retest)
        .properties(&[FailsAtStart, AboutGpu, OftenSurvived])
        .in_logs(
            Weight::Vague,
            "Run it again with the library's own logging on, such as NCCL_DEBUG=INFO, and give \
             triage that log and the node's kernel log.",
        );
}
