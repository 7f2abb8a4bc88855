//! Builds the evidence of all-reduces from a line of text.
//!
//! Semicolons separate the runs. Each gives its hostlist and then a word for each node, or one for
//! all: `a wrong; a wrong; b ok; n[1-2] error:2 error:6`. A second run of the same nodes is a
//! retest. Every node has two cards of one model, and only the one called `new` has another driver.

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::*;

use crate::{Evidence, NodeEvidence};

/// The spec of a run that tests nothing but NCCL.
pub(crate) fn spec() -> BurnInSpec {
    let network = NetworkSpec {
        nccl: true,
        ..NetworkSpec::default()
    };
    BurnInSpec {
        network: Some(network),
        ..BurnInSpec::default()
    }
}

/// A surveyed node that has had no all-reduce.
pub(crate) fn node(name: &str, cards: u32) -> NodeEvidence {
    let gpu = |index| Gpu {
        index,
        ..Gpu::default()
    };
    let driver = Driver {
        version: if name == "new" { "2" } else { "1" }.into(),
        ..Driver::default()
    };
    let inventory = Inventory {
        node: name.into(),
        host: Some(Host::default()),
        driver: Some(driver),
        gpus: (0..cards).map(gpu).collect(),
        capabilities: vec![Capability::Traffic.into()],
        ..Inventory::default()
    };
    NodeEvidence {
        inventory,
        surveyed: true,
        ..NodeEvidence::default()
    }
}

/// The evidence of these runs.
pub(crate) fn evidence(log: &str) -> Evidence {
    let mut evidence = Evidence::default();
    let mut seen = Vec::new();
    for (number, line) in log.split(';').enumerate() {
        let (list, words) = line.trim().split_once(' ').unwrap();
        let nodes = hostlist::expand(list).unwrap();
        let work = AllReduce {
            ranks: 2 * nodes.len() as u32,
            nodes: nodes.clone(),
            is_retest: seen.contains(&list),
            ..AllReduce::default()
        };
        seen.push(list);
        for (name, word) in nodes.iter().zip(words.split(' ').cycle()) {
            add_member(&mut evidence, &number.to_string(), name, &work, word);
        }
    }
    evidence
}

fn add_member(evidence: &mut Evidence, task_id: &str, name: &str, work: &AllReduce, word: &str) {
    let entry = evidence.nodes.entry(name.into());
    let inventory = &entry.or_insert_with(|| node(name, 2)).inventory;
    let traffic = Traffic {
        gpus: inventory.gpus.clone(),
        kind: Some(traffic::Kind::AllReduce(work.clone())),
    };
    evidence.add_task(Task {
        id: task_id.into(),
        node: name.into(),
        work: Some(task::Work::Traffic(Box::new(traffic))),
        ..Task::default()
    });
    for fact in facts(name, word) {
        let observation = Observation {
            task: task_id.into(),
            fact: Some(fact),
            ..Observation::default()
        };
        evidence.observe(name, &observation).unwrap();
    }
}

fn facts(node: &str, word: &str) -> [Fact; 2] {
    let (word, argument) = word.split_once(':').unwrap_or((word, ""));
    let mut result = AllReduceResult {
        version: 22705,
        bytes: 1000,
        rounds: 3,
        ns: 30,
        checked: 2000,
        planted: 8,
        planted_caught: 8,
        ..AllReduceResult::default()
    };
    let mut kind = Kind::Completed;
    match word {
        "ok" => {}
        "wrong" => result.wrong = 5,
        "slow" => result.ns = 60,
        "blind" => result.planted_caught = 7,
        // The first is an error at the start, and the second one after some rounds.
        "error" | "broke" => {
            result.error = argument.parse().ok();
            result.detail = format!("error {argument}");
            result.checked = if word == "error" { 0 } else { 1000 };
        }
        "absent" => {
            result = AllReduceResult {
                unavailable: "no library".into(),
                ..AllReduceResult::default()
            };
        }
        "too-hot" => kind = Kind::TooHot,
        "lost" => kind = Kind::CardLost,
        "crashed" => kind = Kind::Crashed,
        "busy" => kind = Kind::Busy,
        "setup" => kind = Kind::Setup,
        "went-down" => kind = Kind::WentDown,
        "stopped" => kind = Kind::PartnerEnded,
        _ => panic!("unknown word {word}"),
    }
    let ending = Ending {
        device: ids::gpu(node, 1),
        ..Ending::new(kind, word)
    };
    [Fact::AllReduceResult(result), Fact::Ending(ending)]
}
