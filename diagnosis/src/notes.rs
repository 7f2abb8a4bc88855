//! A burn-in's remarks on nodes and cards, which need no action and change no verdict.

use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, hostlist};

use crate::rules::counted;
use crate::{Attempt, Evidence, NodeEvidence, Target};

/// A remark on all the nodes for which something holds.
struct NodeNote {
    applies: fn(&NodeEvidence) -> bool,
    /// Words the remark, given those nodes as a hostlist.
    text: fn(&str) -> String,
}

const NODE_NOTES: &[NodeNote] = &[
    NodeNote {
        applies: |node| has_no_card_on_its_bus(node) && node.inventory.gpus.is_empty(),
        text: |nodes| format!("No GPU was found on {nodes}."),
    },
    NodeNote {
        applies: |node| {
            let broken_driver = node.inventory.driver_problem();
            has_no_card_on_its_bus(node) && broken_driver.is_some_and(|driver| !driver.absent)
        },
        text: |nodes| {
            format!(
                "NVIDIA's libraries are on {nodes}, but its kernel module is not loaded or does \
                 not work. `fleetctl doctor` says more there."
            )
        },
    },
    NodeNote {
        applies: |node| !node.inventory.pci_problem.is_empty(),
        text: |nodes| {
            format!(
                "The PCI bus of {nodes} cannot be read, so a card that the driver misses would go \
                 unnoticed."
            )
        },
    },
    NodeNote {
        applies: |node| {
            !node.inventory.kernel_log_problem.is_empty() && !node.inventory.gpus.is_empty()
        },
        text: |nodes| {
            format!(
                "The kernel log of {nodes} cannot be read, so its Xid and AER lines were not \
                 checked."
            )
        },
    },
];

/// A remark on all the cards in whose first test something held.
struct CardNote {
    applies: fn(&Attempt) -> bool,
    /// What follows "On 3 cards of n[1-2], ".
    text: &'static str,
}

const CARD_NOTES: &[CardNote] = &[
    CardNote {
        applies: |first| first.rise(|health| health.ecc_corrected).unwrap_or(0) > 0,
        text: "ECC corrected some errors.",
    },
    CardNote {
        applies: |first| {
            let before = first.health_before;
            before.is_some_and(|before| before.ecc_uncorrected > Some(0))
        },
        text: "ECC had counted an uncorrectable error before the test.",
    },
    CardNote {
        applies: |first| {
            let reached = first.health.pcie_generation;
            reached.is_some() && reached < first.health.pcie_max_generation
        },
        text: "the PCIe link stayed below the generation that the card and its slot allow.",
    },
    CardNote {
        applies: |first| {
            first.gpu().is_some_and(|gpu| {
                gpu.power_limit_w.is_some() && gpu.power_limit_w < gpu.default_power_limit_w
            })
        },
        text: "the power limit is below its default, so they ran slower and cooler than they can.",
    },
    CardNote {
        applies: |first| {
            let coverage = first.coverage.as_ref();
            coverage.is_some_and(|coverage| coverage.headroom_bytes > 0)
        },
        text: "some memory was left free for the desktop, and not tested.",
    },
    CardNote {
        applies: |first| first.telemetry.thermal_cap_readings > first.telemetry.readings / 2,
        text: "heat held the clocks down for most of the test.",
    },
    CardNote {
        applies: |first| first.heated.as_ref().is_some_and(|heated| !heated.levelled),
        text: "the temperature was still rising when testing began. A longer --duration tests \
               them hotter.",
    },
];

/// The remarks that apply to a run.
pub(crate) fn of(spec: &BurnInSpec, evidence: &Evidence, targets: &[Target<'_>]) -> Vec<String> {
    let mut notes = Vec::new();
    for note in NODE_NOTES {
        let applies = |node: &&NodeEvidence| spec.gpus && node.surveyed && (note.applies)(node);
        let nodes = evidence.nodes.values().filter(applies);
        let nodes = hostlist::fold(nodes.map(NodeEvidence::name));
        if !nodes.is_empty() {
            notes.push((note.text)(&nodes));
        }
    }
    for note in CARD_NOTES {
        let applies = |card: &&Target<'_>| {
            card.gpu.is_some() && card.attempt(Purpose::First).is_some_and(note.applies)
        };
        let cards: Vec<_> = targets.iter().filter(applies).collect();
        if !cards.is_empty() {
            notes.push(format!("On {}, {}", counted(&cards), note.text));
        }
    }
    notes.extend(second_tries(evidence));
    notes
}

/// A node whose bus and driver both fail to tell has a finding instead.
fn has_no_card_on_its_bus(node: &NodeEvidence) -> bool {
    node.inventory.pci_cards.is_empty() && node.blinding_driver().is_none()
}

/// Says which tests were run again because fleetctl itself failed in them.
fn second_tries(evidence: &Evidence) -> Option<String> {
    let attempts = evidence.nodes.values().flat_map(|node| &node.attempts);
    let mut superseded = attempts.filter(|attempt| attempt.is_superseded);
    let first = superseded.next()?;
    let others = match superseded.count() {
        0 => String::new(),
        more => format!(", as were {more} more"),
    };
    Some(format!(
        "A test of {} was run a second time{others}, because fleetctl itself failed in the first: \
         {}.",
        first.task.devices.join(" and "),
        first.ending.as_ref()?.detail
    ))
}
