//! Turns what an agent has seen into a log like any other, and says what a card was doing at a fault.

use std::collections::BTreeMap;

use fleet_proto::log::Problem;
use fleet_proto::observation::Fact;
use fleet_proto::{Clue, Log, Moment, NodeHistory, Observation, ending};

use crate::timestamp;

/// As for the burn-in's rule, the flag must last: a watch reads every five seconds.
const LASTING_READINGS: u32 = 2;
const RECENT_MS: u64 = 10 * 60 * 1000;

pub fn as_log(history: &NodeHistory, since_ms: u64) -> Log {
    let inventory = history.inventory.clone().unwrap_or_default();
    let own = |code: &str, unix_ms, text: String, device: &str| {
        let gpu = inventory
            .gpus
            .iter()
            .find(|gpu| inventory.gpu_id(gpu.index) == device);
        let at = Some(Moment::utc(unix_ms));
        let pci_address = gpu.map(|gpu| gpu.pci_address.clone()).unwrap_or_default();
        Clue {
            code: code.into(),
            about_node: true,
            text,
            at,
            last_at: at,
            count: 1,
            pci_address,
            gpu: gpu.map(|gpu| gpu.index),
            ..Clue::default()
        }
    };
    let mut clues = Vec::new();
    let mut boot = None;
    for Observation {
        fact,
        unix_ms,
        device,
        ..
    } in &history.observations
    {
        match fact {
            Some(Fact::Clue(clue)) => clues.push(clue.clone()),
            Some(Fact::Boot(next))
                if boot
                    .replace(&next.id)
                    .is_some_and(|before| *before != next.id) =>
            {
                clues.push(own(
                    "node-rebooted",
                    next.unix_ms,
                    "the node booted".into(),
                    "",
                ));
            }
            Some(Fact::Ending(why)) if why.kind() == ending::Kind::CardLost => {
                clues.push(own("card-lost", *unix_ms, why.detail.clone(), device))
            }
            Some(Fact::Ending(why)) => {
                clues.push(own("sensor-error", *unix_ms, why.detail.clone(), device))
            }
            Some(Fact::Telemetry(window))
                if window.thermal_slowdown_readings >= LASTING_READINGS =>
            {
                let text = format!(
                    "NVML showed a thermal slowdown, at up to {:.0} C",
                    window.temperature_c.unwrap_or_default().max
                );
                clues.push(own("card-overheated", window.end_unix_ms, text, device));
            }
            _ => {}
        }
    }
    if !history.online {
        clues.push(own(
            "node-went-silent",
            history.last_seen_unix_ms,
            "its agent was last heard from".into(),
            "",
        ));
    }
    let time = |clue: &Clue| clue.last_at.and_then(|at| at.unix_ms);
    clues.retain(|clue| time(clue).is_none_or(|at| at >= since_ms as i64));
    // An agent that restarts reads the kernel's buffer again.
    let mut once = BTreeMap::new();
    for clue in clues {
        let when = clue.at.and_then(|at| at.uptime_ms.or(at.unix_ms));
        once.entry((when, clue.text.clone(), clue.gpu))
            .or_insert(clue);
    }
    let mut clues: Vec<_> = once.into_values().collect();
    clues.sort_by_key(|clue| (clue.at.and_then(|at| at.unix_ms), clue.column));
    let cards = inventory.gpus.iter().map(|gpu| {
        own(
            "context",
            since_ms,
            String::new(),
            &inventory.gpu_id(gpu.index),
        )
    });
    let place = |(column, clue): (u64, Clue)| Clue {
        node: inventory.node.clone(),
        about_node: true,
        line: 0,
        last_line: 0,
        column,
        ..clue
    };

    let detail = match &*inventory.kernel_log_problem {
        "" if !history.online && history.last_seen_unix_ms < since_ms => {
            format!(
                "it has been offline since {}",
                timestamp(history.last_seen_unix_ms)
            )
        }
        problem => problem.into(),
    };
    let problem = if detail.is_empty() {
        Problem::None
    } else {
        Problem::Unreadable
    };
    Log {
        name: format!("node {}", inventory.node),
        problem: problem.into(),
        detail,
        clues: (0..).zip(cards.chain(clues)).map(place).collect(),
        ..Log::default()
    }
}

/// Who held the card at that time, and how hot it had been.
pub fn circumstances(histories: &[NodeHistory], device: &str, at: Option<Moment>) -> Vec<String> {
    let node = fleet_proto::ids::node_of(device);
    let own = histories.iter().filter(|history| {
        history
            .inventory
            .as_ref()
            .is_some_and(|inventory| inventory.node == node)
    });
    let observations = own
        .flat_map(|history| &history.observations)
        .filter(|observation| observation.device == device);
    let at_ms = at
        .and_then(|at| at.unix_ms)
        .map_or(u64::MAX, |at| at as u64);
    let mut holders = None;
    let mut hottest = None::<f32>;
    for observation in observations {
        match &observation.fact {
            Some(Fact::Holders(now)) if observation.unix_ms <= at_ms => {
                holders = Some(&now.processes)
            }
            Some(Fact::Telemetry(window))
                if window.start_unix_ms <= at_ms
                    && window.end_unix_ms.saturating_add(RECENT_MS) >= at_ms =>
            {
                hottest = hottest
                    .into_iter()
                    .chain(window.temperature_c.map(|spread| spread.max))
                    .reduce(f32::max);
            }
            _ => {}
        }
    }
    let name = |(pid, name): (&u32, &String)| {
        if name.is_empty() {
            format!("pid {pid}")
        } else {
            format!("pid {pid} ({name})")
        }
    };
    let held = holders.filter(|all| !all.is_empty()).map(|all| {
        format!(
            "{device} was held by {}",
            all.iter().map(name).collect::<Vec<_>>().join(", ")
        )
    });
    held.into_iter()
        .chain(hottest.map(|celsius| format!("{device} reached {celsius:.0} C around that time")))
        .collect()
}
