//! What the agent of a node would say, with no cards behind it. It says little, so that a
//! simulated schedule of crashes gets through a whole run.

use std::collections::{HashMap, HashSet};

use fleet_platform::unix_ms;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::*;

/// The telemetry windows of one card's test.
pub const WINDOWS: usize = 3;
const MEMORY_BYTES: u64 = 80 << 30;

/// A node of H100s, eight to a rack.
pub fn inventory(number: usize, cards: u32) -> Inventory {
    let scrambled = (number as u32).wrapping_mul(0x9E37_79B1);
    let card = |index: u32| Gpu {
        index,
        uuid: format!("GPU-{scrambled:08x}-0000-4000-8000-{index:012x}"),
        pci_address: format!("0000:{:02x}:00.0", 0x18 + 16 * index),
        serial: format!("165{number:08}{index:02}"),
        model: "NVIDIA H100 80GB HBM3".into(),
        arch: "sm_90".into(),
        memory_mib: MEMORY_BYTES >> 20,
        vbios: "96.00.74.00.01".into(),
        power_limit_w: Some(700),
        ..Gpu::default()
    };
    let on_the_bus = |gpu: &Gpu| PciCard {
        address: gpu.pci_address.clone(),
        ..PciCard::default()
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
        pci_cards: gpus.iter().map(on_the_bus).collect(),
        gpus,
        capabilities: vec![Capability::Steps.into()],
        ..Inventory::default()
    }
}

/// The tasks of one start of an agent.
#[derive(Default)]
pub struct FakeAgent {
    /// The ids of all the tasks that it has been sent.
    pub seen: HashSet<String>,
    /// The members of steps that wait for the coordinator's word.
    waiting: HashMap<String, Task>,
}

/// What an order sets going.
#[derive(Default)]
pub struct Response {
    /// All that will be observed, in order.
    pub observations: Vec<Observation>,
}

impl FakeAgent {
    /// `bad_card` is the id of a card with a stuck bit.
    pub fn obey(&mut self, order: Order, node: &Inventory, bad_card: &str) -> Response {
        match order {
            Order::Start(task) if self.seen.insert(task.id.clone()) => {
                if task.member.is_none() {
                    return work(&task, node, bad_card);
                }
                let response = at_once(&task, Fact::Ready(Ready::default()));
                self.waiting.insert(task.id.clone(), task);
                response
            }
            Order::Go(go)
                if self
                    .waiting
                    .get(&go.task)
                    .is_some_and(|task| !task.watches_far_end()) =>
            {
                let task = self.waiting.remove(&go.task).unwrap_or_default();
                work(&task, node, bad_card)
            }
            Order::EndMember(end) => {
                let kind = if end.completed {
                    Kind::Completed
                } else {
                    Kind::PartnerEnded
                };
                match self.waiting.remove(&end.task) {
                    Some(task) => at_once(&task, Fact::Ending(Ending::new(kind, ""))),
                    None => Response::default(),
                }
            }
            _ => Response::default(),
        }
    }
}

fn observation(task: &Task, fact: Fact) -> Observation {
    Observation {
        task: task.id.clone(),
        device: task.device().into(),
        unix_ms: unix_ms(),
        fact: Some(fact),
    }
}

fn at_once(task: &Task, fact: Fact) -> Response {
    Response {
        observations: vec![observation(task, fact)],
    }
}

fn work(task: &Task, node: &Inventory, bad_card: &str) -> Response {
    let mut facts = match task.stress() {
        Some(stress) => facts_of_load(stress, task.device() == bad_card),
        None => vec![Fact::Inventory(node.clone())],
    };
    facts.push(Fact::Ending(Ending::new(Kind::Completed, "")));
    Response {
        observations: facts
            .into_iter()
            .map(|fact| observation(task, fact))
            .collect(),
    }
}

fn facts_of_load(stress: &Stress, is_bad: bool) -> Vec<Fact> {
    let is_link = stress.peer.is_some();
    let mut facts = vec![Fact::Coverage(Coverage {
        tested_bytes: MEMORY_BYTES,
        free_bytes: MEMORY_BYTES,
        units: 132,
        code_path: if is_link { "direct" } else { "ptx" }.into(),
        ..Coverage::default()
    })];
    if !is_link {
        facts.extend(vec![Fact::Telemetry(steady_window()); WINDOWS]);
    }
    if is_bad && !is_link {
        let stuck_bit = Miscompare {
            offset: 4096,
            got: 1 << 17,
            ..Miscompare::default()
        };
        facts.push(Fact::Miscompares(Miscompares {
            test: Test::March.into(),
            total: 1,
            samples: vec![stuck_bit],
            ..Miscompares::default()
        }));
    }
    facts.extend(stress.tests.iter().map(clean_tally).map(Fact::Tally));
    facts
}

fn steady_window() -> TelemetryWindow {
    let steady = |mean| {
        Some(Spread {
            min: mean,
            mean,
            max: mean,
        })
    };
    TelemetryWindow {
        readings: 100,
        temperature_c: steady(70.0),
        power_w: steady(690.0),
        sm_clock_mhz: steady(1900.0),
        ..TelemetryWindow::default()
    }
}

fn clean_tally(plan: &TestPlan) -> Tally {
    let rounds = plan.min_rounds.into();
    Tally {
        test: plan.test,
        rounds,
        checked: 1 << 40,
        planted: rounds,
        planted_caught: rounds,
        // About 2,700 GB/s, which suits the model.
        bytes_moved: 1 << 40,
        busy_ns: 400_000_000,
        ..Tally::default()
    }
}
