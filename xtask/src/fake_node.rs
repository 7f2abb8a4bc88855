//! What the agent of a node would say, with no cards behind it. It is the load on the coordinator in its benchmark
//! and its simulation.

use fleet_platform::unix_ms;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::*;

const WINDOWS: usize = 3;
const MEMORY_BYTES: u64 = 80 << 30;

pub fn inventory(number: usize, cards: u32) -> Inventory {
    let card = |index: u32| Gpu {
        index,
        uuid: format!(
            "GPU-{:08x}-0000-4000-8000-{index:012x}",
            (number as u32).wrapping_mul(0x9E37_79B1)
        ),
        pci_address: format!("0000:{:02x}:00.0", 0x18 + 16 * index),
        serial: format!("165{number:08}{index:02}"),
        model: "NVIDIA H100 80GB HBM3".into(),
        arch: "sm_90".into(),
        memory_mib: MEMORY_BYTES >> 20,
        vbios: "96.00.74.00.01".into(),
        power_limit_w: Some(700),
        ..Gpu::default()
    };
    let gpus: Vec<_> = (0..cards).map(card).collect();
    Inventory {
        node: format!("n{number:05}"),
        labels: [("rack".into(), format!("r{}", number / 8))].into(),
        host: Some(Host::default()),
        driver: Some(Driver {
            version: "570.86.15".into(),
            simulated: true,
            ..Driver::default()
        }),
        pci_cards: gpus
            .iter()
            .map(|gpu| PciCard {
                address: gpu.pci_address.clone(),
                ..PciCard::default()
            })
            .collect(),
        gpus,
        ..Inventory::default()
    }
}

/// In order. `bad` is the id of a card with a stuck bit.
pub fn observations(node: &Inventory, task: &Task, bad: &str) -> Vec<Observation> {
    let mut facts = Vec::new();
    if let Some(stress) = task.stress() {
        let is_link = stress.peer.is_some();
        let is_bad = stress.peer.is_none() && task.device() == bad;
        let code_path = if is_link { "direct" } else { "ptx" }.into();
        facts.push(Fact::Coverage(Coverage {
            tested_bytes: MEMORY_BYTES,
            free_bytes: MEMORY_BYTES,
            units: 132,
            code_path,
            ..Coverage::default()
        }));
        let spread = |mean| {
            Some(Spread {
                min: mean,
                mean,
                max: mean,
            })
        };
        let window = TelemetryWindow {
            readings: 100,
            temperature_c: spread(70.0),
            power_w: spread(690.0),
            sm_clock_mhz: spread(1900.0),
            ..Default::default()
        };
        facts.extend(vec![
            Fact::Telemetry(window);
            if is_link { 0 } else { WINDOWS }
        ]);
        let samples = vec![Miscompare {
            offset: 4096,
            got: 1 << 17,
            ..Miscompare::default()
        }];
        facts.extend(is_bad.then(|| {
            Fact::Miscompares(Miscompares {
                test: Test::March.into(),
                total: 1,
                samples,
                ..Default::default()
            })
        }));
        facts.extend(stress.tests.iter().map(|plan| {
            let rounds = plan.min_rounds.into();
            let amount = 1 << 40;
            Fact::Tally(Tally {
                test: plan.test,
                rounds,
                checked: amount,
                planted: rounds,
                planted_caught: rounds,
                bytes_moved: amount,
                // About 2,700 GB/s, which suits the model.
                busy_ns: 400_000_000,
                ..Tally::default()
            })
        }));
    } else {
        facts.push(Fact::Inventory(node.clone()));
    }
    facts.push(Fact::Ending(Ending::new(Kind::Completed, "")));
    let observation = |fact| Observation {
        task: task.id.clone(),
        device: task.device().into(),
        unix_ms: unix_ms(),
        fact: Some(fact),
    };
    facts.into_iter().map(observation).collect()
}
