//! A node of H100s with an InfiniBand adapter for each, and what its sensors and its tests read.

use fleet_proto::network_port::Link;
use fleet_proto::{
    Capability, Coverage, Driver, Fabric, Gpu, Health, Host, Inventory, Miscompare, Miscompares,
    NetworkPort, PciCard, Port, PortCounters, Reading, Stress, Tally, Test, Usage,
};

const MEMORY_MIB: u64 = 81_559;
const NODES_A_RACK: usize = 8;
/// NVML's bit for a card that runs at its power limit.
const POWER_CAP: u64 = 0x4;

pub fn node_name(number: usize) -> String {
    format!("n{number:05}")
}

pub fn inventory(number: usize, cards: u32) -> Inventory {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let gpus: Vec<_> = (0..cards).map(|index| gpu(index, &mut random)).collect();
    let on_the_bus = |gpu: &Gpu| PciCard {
        address: gpu.pci_address.clone(),
        slot: (gpu.index + 1).to_string(),
        driver: "nvidia".into(),
        port_width: Some(16),
        ..PciCard::default()
    };
    let port = |gpu: &Gpu| Port {
        name: format!("mlx5_{}/1", gpu.index),
        active: true,
        gbit_per_s: 400,
        errors: 4,
        link_downs: Some(1),
    };
    let capabilities = [
        Capability::Steps,
        Capability::Traffic,
        Capability::WideTrials,
        Capability::Live,
    ];
    Inventory {
        node: node_name(number),
        labels: [("rack".into(), format!("r{}", number / NODES_A_RACK))].into(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        boot_id: uuid(&mut random),
        host: Some(Host {
            cpu_model: "Intel(R) Xeon(R) Platinum 8480C".into(),
            cores: 224,
            memory_bytes: 2 << 40,
            kernel: "5.15.0-1046-nvidia".into(),
        }),
        driver: Some(Driver {
            version: "580.65.06".into(),
            cuda_version: 13_000,
            simulated: true,
            ..Driver::default()
        }),
        pci_cards: gpus.iter().map(on_the_bus).collect(),
        ports: gpus.iter().map(port).collect(),
        network_ports: gpus.iter().map(|gpu| adapter(gpu, &mut random)).collect(),
        gpus,
        tests: Test::all().map(Into::into).collect(),
        capabilities: capabilities.map(Into::into).into(),
        ..Inventory::default()
    }
}

fn uuid(random: &mut fastrand::Rng) -> String {
    let mut digits = format!("{:032x}", random.u128(..));
    for at in [20, 16, 12, 8] {
        digits.insert(at, '-');
    }
    digits
}

fn gpu(index: u32, random: &mut fastrand::Rng) -> Gpu {
    Gpu {
        index,
        uuid: format!("GPU-{}", uuid(random)),
        pci_address: format!("0000:{:02x}:00.0", 0x18 + 16 * index),
        serial: format!("165{:010}", random.u64(..10_000_000_000)),
        model: "NVIDIA H100 80GB HBM3".into(),
        arch: "sm_90".into(),
        memory_mib: MEMORY_MIB,
        vbios: "96.00.74.00.01".into(),
        power_limit_w: Some(700),
        default_power_limit_w: Some(700),
        slowdown_margin_c: Some(-2),
        shutdown_margin_c: Some(-8),
        max_sm_clock_mhz: Some(1980),
        peak_gb_per_s: Some(3350),
        ecc: Some(true),
        health: Some(health_at_rest()),
        ..Gpu::default()
    }
}

fn adapter(nearest: &Gpu, random: &mut fastrand::Rng) -> NetworkPort {
    NetworkPort {
        name: format!("mlx5_{}", nearest.index),
        link: Link::Infiniband.into(),
        up: true,
        mbit_per_s: 400_000,
        pci_address: format!("0000:{:02x}:00.0", 0x19 + 16 * nearest.index),
        hardware_address: format!("{:016x}", random.u64(..)),
        model: "MT4129".into(),
        nearest_gpu: nearest.pci_address.clone(),
        counters: Some(PortCounters {
            errors: Some(3),
            link_downs: Some(1),
            sent_packets: Some(random.u64(..1 << 40)),
            received_packets: Some(random.u64(..1 << 40)),
            retransmissions: Some(0),
        }),
        ..NetworkPort::default()
    }
}

pub fn health_at_rest() -> Health {
    Health {
        ecc_corrected: Some(0),
        ecc_uncorrected: Some(0),
        remapped_rows: Some(0),
        repair_pending: Some(false),
        remap_failed: Some(false),
        pcie_replays: Some(700),
        pcie_max_width: Some(16),
        pcie_max_generation: Some(5),
        nvlinks_active: Some(18),
        nvlink_crc_errors: Some(0),
        nvlink_errors: Some(0),
        sram_threshold_exceeded: Some(false),
        recovery_action: Some(0),
        part_repair_pending: Some(false),
        fabric: Some(Fabric::Healthy.into()),
        ..Health::default()
    }
}

pub fn health_under_load() -> Health {
    Health {
        pcie_width: Some(16),
        pcie_generation: Some(5),
        ..health_at_rest()
    }
}

pub fn health_of_host() -> Health {
    Health {
        ecc_corrected: Some(0),
        ecc_uncorrected: Some(0),
        ..Health::default()
    }
}

/// A reading under load. It has noise, so that it compresses no better than a real one.
pub fn reading(unix_ms: u64) -> Reading {
    let temperature_c = fastrand::i32(68..=72);
    Reading {
        unix_ms,
        temperature_c: Some(temperature_c),
        power_w: Some(fastrand::u32(660..=700)),
        sm_clock_mhz: Some(fastrand::u32(1800..=1980)),
        memory_clock_mhz: Some(2619),
        fan_percent: None,
        throttle_reasons: Some(POWER_CAP),
        usage: Some(Usage {
            used_mib: Some(MEMORY_MIB - 600),
            ..Usage::default()
        }),
        margin_c: Some(87 - temperature_c),
        memory_temperature_c: Some(temperature_c + 7),
    }
}

pub fn coverage(stress: &Stress) -> Coverage {
    let (total_bytes, units, code_path) = match (&stress.gpu, &stress.peer) {
        (Some(_), Some(_)) => (0, 0, "direct"),
        (Some(_), None) => (MEMORY_MIB << 20, 132, "ptx"),
        (None, _) => (2 << 40, 224, "avx2"),
    };
    let free_bytes = total_bytes / 100 * 99;
    let headroom_bytes = match stress.gpu {
        Some(_) => 0,
        None => free_bytes / 5,
    };
    Coverage {
        tested_bytes: free_bytes - headroom_bytes,
        free_bytes,
        total_bytes,
        headroom_bytes,
        units,
        code_path: code_path.into(),
        empty_launch_ns: (code_path == "ptx").then_some(2000.0),
    }
}

/// A test's totals after so many rounds, at about the speed of an H100.
pub fn tally(test: Test, rounds: u64) -> Tally {
    const ROUND_NS: u64 = 50_000_000;
    let (bytes_per_ns, flops_per_ns) = match test {
        Test::Copy => (52, 0),
        Test::Peer => (370, 0),
        Test::Matmul => (0, 45_000),
        _ if test.sweeps_memory() => (2860, 0),
        _ => (0, 600_000),
    };
    let work_ns = rounds * ROUND_NS;
    Tally {
        test: test.into(),
        rounds,
        checked: rounds * 10_690_101_248,
        planted: 2 * rounds,
        planted_caught: 2 * rounds,
        bytes_moved: bytes_per_ns * work_ns,
        flops: flops_per_ns * work_ns,
        busy_ns: work_ns + fastrand::u64(..=work_ns / 100),
        launches: if flops_per_ns > 0 { 3 * rounds } else { 0 },
        ..Tally::default()
    }
}

/// What one round of the march finds on a card with a stuck bit.
pub fn stuck_bit(round: u64) -> Miscompares {
    let sample = Miscompare {
        offset: 4096,
        got: 1 << 17,
        ..Miscompare::default()
    };
    Miscompares {
        test: Test::March.into(),
        round,
        temperature_c: Some(70),
        total: 1,
        samples: vec![sample],
    }
}
