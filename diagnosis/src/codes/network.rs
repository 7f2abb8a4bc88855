//! The codes that a test of the traffic between nodes gives.

area! {
    network:

    /// Data arrived damaged through this port with several partners, which were clean with others.
    PortCorruptsData = entry("port-corrupts-data", Cause::Hardware, Action::Diagnose)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// The port has a link, but reaches none of its partners, which reach others.
    PortUnreachable = entry("port-unreachable", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// The port has no link, and the same port of most other nodes has one.
    PortDown = entry("port-down", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// The port lost packets with every partner, and those partners lost none with others.
    PortLosesPackets = entry("port-loses-packets", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// The port was slower than like ports with every partner, or its link has agreed on a lower
    /// rate than the same adapter has on most nodes.
    PortSlow = entry("port-slow", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[NeedsTraffic, NeedsFullRate]);

    /// The port lost its link, or counted too many damaged packets, while it carried traffic.
    PortCountsErrors = entry("port-counts-errors", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// The ports of one node are faulty alike, so the fault lies in what they share: an adapter, a
    /// PCIe link or the host's memory.
    NodePortsFaulty = entry("node-ports-faulty", Cause::Hardware, Action::Diagnose)
        .component(Component::Network)
        .properties(&[NeedsTraffic, NeedsFullRate]);

    /// Data was damaged or lost between two ports, and no other flow shows which of them, or what
    /// between them, is at fault.
    NetworkPathFaulty = entry("network-path-faulty", Cause::Hardware, Action::Diagnose)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// Flows between these ports were slow or got no answer, and no other flow shows why.
    NetworkPathUnexplained =
        entry("network-path-unexplained", Cause::Undetermined, Action::Diagnose)
            .component(Component::Network)
            .properties(&[NeedsTraffic, NeedsFullRate]);

    /// The port's TCP flows were slow, but its host's cores were too busy to fill the link.
    NetworkHostBound = entry("network-host-bound", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .properties(&[NeedsTraffic, NeedsFullRate]);

    /// The port is sound from host memory, and slow, wrong or broken from GPU memory. That points
    /// at the PCIe path between the adapter and the GPU, or at its settings.
    GpuDirectFaulty = entry("gpu-direct-faulty", Cause::Undetermined, Action::Diagnose)
        .component(Component::Pcie)
        .properties(&[NeedsTraffic, NeedsFullRate]);

    /// A leaf switch's ports are sound with each other, and slow or faulty with those of every
    /// other leaf. No node is at fault.
    UplinkFaulty = entry("uplink-faulty", Cause::Environment, Action::Diagnose)
        .component(Component::Network)
        .properties(&[NeedsTraffic, NeedsFullRate]);

    /// Most ports of a leaf switch, or of a whole rail, are faulty alike. So the fault lies in what
    /// they share, and none of them is blamed.
    FabricFaulty = entry("fabric-faulty", Cause::Environment, Action::Diagnose)
        .component(Component::Network)
        .properties(&[NeedsTraffic, NeedsFullRate]);

    /// The RDMA ports of a rail are all far slower than the rate of their links.
    FabricSlow = entry("fabric-slow", Cause::Environment, Action::FixSetup)
        .component(Component::Network)
        .properties(&[NeedsTraffic, NeedsFullRate]);

    /// The port can be reached, but a firewall, a route or the fabric's set-up keeps the test's
    /// traffic out.
    NetworkBlocked = entry("network-blocked", Cause::Environment, Action::FixSetup)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// The port's MTU differs from that of most ports of its rail, or packets of that size do not
    /// get through.
    NetworkMtu = entry("network-mtu", Cause::Environment, Action::FixSetup)
        .component(Component::Network)
        .properties(&[NeedsTraffic]);

    /// The network was to be tested, but a port had no partner, or a node had no port that shares
    /// a network with another node.
    NoNetworkPartner = entry("no-network-partner", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .properties(&[MereAbsence]);
}
