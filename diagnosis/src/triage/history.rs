//! Turns what an agent has seen into a log like any other, and says what a card was doing at the
//! time of a fault.

use std::collections::BTreeMap;

use fleet_proto::log::{Kind, Problem};
use fleet_proto::observation::Fact;
use fleet_proto::{
    Clue, Gpu, Inventory, Log, MAX_HISTORY, Moment, NodeHistory, Observation, ending, ids,
};

use crate::{Code, timestamp};

/// A thermal slowdown counts once this many readings show it. A watch reads every five seconds.
const LASTING_READINGS: u32 = 2;
/// A card's temperature this long before a fault is still worth quoting.
const RECENT_MS: u64 = 10 * 60 * 1000;

/// The node's news from `since_ms` on, in the order of time, after a fact for each of its cards.
pub(super) fn as_log(history: &NodeHistory, since_ms: u64) -> Log {
    let inventory = history.inventory.clone().unwrap_or_default();
    let mut news = news(history, &inventory);
    news.retain(|clue| {
        let last_ms = clue.last_at.and_then(|at| at.unix_ms);
        last_ms.is_none_or(|last_ms| last_ms >= since_ms as i64)
    });
    let dropped = news.iter().filter_map(dropped_lines);
    let dropped = dropped.fold(0, u64::saturating_add);
    let mut news = without_repeats(news);
    news.sort_by_key(|clue| (clue.at.and_then(|at| at.unix_ms), clue.column));

    let card_fact = |gpu| clue(Clue::CONTEXT, since_ms, "", Some(gpu));
    let mut clues: Vec<_> = inventory.gpus.iter().map(card_fact).chain(news).collect();
    // This log has no lines, so the columns alone give the order.
    for (column, clue) in (0..).zip(&mut clues) {
        clue.node.clone_from(&inventory.node);
        clue.about_node = true;
        clue.line = 0;
        clue.last_line = 0;
        clue.column = column;
    }

    let mut details = why_incomplete(history, &inventory, since_ms);
    let problem = if details.is_empty() {
        Problem::None
    } else {
        Problem::Unreadable
    };
    // No fault can hide among repeats, so they do not make the history unreadable.
    if dropped > 0 {
        details.push(format!(
            "its agent dropped {dropped} repeats in a storm of kernel lines, and kept the first of \
             each kind on each card"
        ));
    }
    Log {
        name: format!("node {}", inventory.node),
        problem: problem.into(),
        detail: details.join("; "),
        clues,
        kind: Kind::SystemLog.into(),
        ..Log::default()
    }
}

/// The clues from the node's kernel log, and one for each event that the agent saw itself.
fn news(history: &NodeHistory, inventory: &Inventory) -> Vec<Clue> {
    let mut clues = Vec::new();
    let mut last_boot_id = None;
    for observation in &history.observations {
        let is_its_card = |gpu: &&Gpu| inventory.gpu_id(gpu.index) == observation.device;
        let gpu = || inventory.gpus.iter().find(is_its_card);
        match &observation.fact {
            Some(Fact::Clue(clue)) => clues.push(clue.clone()),
            Some(Fact::Boot(boot)) => {
                if last_boot_id.is_some_and(|id| id != &boot.id) {
                    let code = Code::NodeRebooted;
                    clues.push(clue(code.id(), boot.unix_ms, "the node booted", None));
                }
                last_boot_id = Some(&boot.id);
            }
            Some(Fact::Ending(ending)) => {
                let code = match ending.kind() {
                    ending::Kind::CardLost => Code::CardLost,
                    _ => Code::SensorError,
                };
                clues.push(clue(code.id(), observation.unix_ms, &ending.detail, gpu()));
            }
            Some(Fact::Telemetry(window))
                if window.thermal_slowdown_readings >= LASTING_READINGS =>
            {
                let celsius = window.temperature_c.unwrap_or_default().max;
                let text = format!("NVML showed a thermal slowdown, at up to {celsius:.0} C");
                clues.push(clue(
                    Code::CardOverheated.id(),
                    window.end_unix_ms,
                    &text,
                    gpu(),
                ));
            }
            _ => {}
        }
    }
    if !history.online {
        let text = "its agent was last heard from";
        clues.push(clue(
            Code::NodeWentSilent.id(),
            history.last_seen_unix_ms,
            text,
            None,
        ));
    }
    clues
}

fn clue(code: &str, unix_ms: u64, text: &str, gpu: Option<&Gpu>) -> Clue {
    let at = Some(Moment::utc(unix_ms));
    Clue {
        code: code.into(),
        text: text.into(),
        at,
        last_at: at,
        count: 1,
        pci_address: gpu.map(|gpu| gpu.pci_address.clone()).unwrap_or_default(),
        gpu: gpu.map(|gpu| gpu.index),
        ..Clue::default()
    }
}

/// An agent that restarts reads the kernel's buffer again, and sends the same lines once more.
fn without_repeats(clues: Vec<Clue>) -> Vec<Clue> {
    let mut distinct = BTreeMap::new();
    for clue in clues {
        let time = clue.at.and_then(|at| at.uptime_ms.or(at.unix_ms));
        distinct
            .entry((time, clue.text.clone(), clue.gpu))
            .or_insert(clue);
    }
    distinct.into_values().collect()
}

/// Why the history may lack something. It is empty if the history is whole.
fn why_incomplete(history: &NodeHistory, inventory: &Inventory, since_ms: u64) -> Vec<String> {
    let mut reasons = Vec::new();
    if !inventory.kernel_log_problem.is_empty() {
        reasons.push(inventory.kernel_log_problem.clone());
    } else if !history.online && history.last_seen_unix_ms < since_ms {
        let last_seen = timestamp(history.last_seen_unix_ms);
        reasons.push(format!("it has been offline since {last_seen}"));
    }
    if history.observations.len() == MAX_HISTORY
        && let Some(oldest) = history.observations.first()
    {
        reasons.push(format!(
            "only its newest {MAX_HISTORY} events were read, so give triage its kernel log for the \
             time before {}",
            timestamp(oldest.unix_ms)
        ));
    }
    reasons
}

/// How many of the kernel's lines the agent dropped, if the clue is its word on that.
fn dropped_lines(clue: &Clue) -> Option<u64> {
    clue.values.get(Clue::DROPPED)?.parse().ok()
}

/// Lines that say who held the card at that time, and how hot it had been.
pub(super) fn circumstances(
    histories: &[NodeHistory],
    device: &str,
    at: Option<Moment>,
) -> Vec<String> {
    let node = ids::node_of(device);
    let is_its_node = |inventory: &Inventory| inventory.node == node;
    let observations: Vec<_> = histories
        .iter()
        .filter(|history| history.inventory.as_ref().is_some_and(is_its_node))
        .flat_map(|history| &history.observations)
        .filter(|observation| observation.device == device)
        .collect();
    let at_ms = at
        .and_then(|at| at.unix_ms)
        .map_or(u64::MAX, |ms| ms as u64);

    let mut lines = Vec::new();
    let holders = holders_at(&observations, at_ms);
    if !holders.is_empty() {
        lines.push(format!("{device} was held by {}", holders.join(", ")));
    }
    if let Some(celsius) = peak_temperature_before(&observations, at_ms) {
        lines.push(format!("{device} reached {celsius:.0} C around that time"));
    }
    lines
}

/// The processes that were last seen on a card by that time.
fn holders_at(observations: &[&Observation], at_ms: u64) -> Vec<String> {
    let describe = |(pid, name): (&u32, &String)| {
        if name.is_empty() {
            format!("pid {pid}")
        } else {
            format!("pid {pid} ({name})")
        }
    };
    for observation in observations.iter().rev() {
        if let Some(Fact::Holders(holders)) = &observation.fact
            && observation.unix_ms <= at_ms
        {
            return holders.processes.iter().map(describe).collect();
        }
    }
    Vec::new()
}

fn peak_temperature_before(observations: &[&Observation], at_ms: u64) -> Option<f32> {
    let mut peaks = Vec::new();
    for observation in observations {
        if let Some(Fact::Telemetry(window)) = &observation.fact
            && window.start_unix_ms <= at_ms
            && window.end_unix_ms.saturating_add(RECENT_MS) >= at_ms
            && let Some(temperature) = window.temperature_c
        {
            peaks.push(temperature.max);
        }
    }
    peaks.into_iter().reduce(f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cause, Meanings, Report, triage};

    fn report_on(fact: Fact, times: usize) -> Report {
        let observation = Observation {
            fact: Some(fact),
            ..Observation::default()
        };
        let history = NodeHistory {
            online: true,
            observations: vec![observation; times],
            ..NodeHistory::default()
        };
        triage(Meanings::built_in(), Vec::new(), &[history], 0)
    }

    /// The codes and the culprits that these clues give, each on its node.
    fn findings_of(clues: &[(&str, Clue)]) -> Vec<String> {
        let history = |of_node: &[(&str, Clue)]| {
            let observation = |(_, clue): &(&str, Clue)| Observation {
                fact: Some(Fact::Clue(clue.clone())),
                ..Observation::default()
            };
            NodeHistory {
                inventory: Some(Inventory {
                    node: of_node[0].0.into(),
                    ..Inventory::default()
                }),
                online: true,
                observations: of_node.iter().map(observation).collect(),
                ..NodeHistory::default()
            }
        };
        let by_node = clues.chunk_by(|left, right| left.0 == right.0);
        let histories: Vec<_> = by_node.map(history).collect();
        let report = triage(Meanings::built_in(), Vec::new(), &histories, 0);
        let line = |finding: crate::Finding| {
            [vec![finding.code], finding.devices, finding.nodes]
                .concat()
                .join(" ")
        };
        report.findings.into_iter().map(line).collect()
    }

    fn watched(code: &str) -> Clue {
        let values = [(Clue::PORT, "mlx5_1"), (Clue::ADAPTER, "0000:5e:00.0")];
        Clue {
            values: values.map(|(key, value)| (key.into(), value.into())).into(),
            ..clue(code, 1000, "", None)
        }
    }

    #[test]
    fn the_watch_and_the_kernel_give_one_account_of_a_port() {
        let beside = |code: Code, unix_ms: u64, text: &str| {
            let line = Clue {
                count: 3,
                ..clue(code.id(), unix_ms, text, None)
            };
            let mut findings = findings_of(&[("n1", watched(Clue::PORT_FLAPPING)), ("n1", line)]);
            findings.sort();
            findings
        };
        let both = ["port-failed n1", "port-flapping n1/mlx5_1"];
        let of_its_adapter = "mlx5_core 0000:5e:00.0: Port module event[error]";
        assert_eq!(beside(Code::PortFailed, 2000, of_its_adapter), both[..1]);
        assert_eq!(beside(Code::PortFailed, 3_600_000, of_its_adapter), both);
        assert_eq!(beside(Code::PortFailed, 2000, "mlx5_10:1 port error"), both);
        assert_eq!(
            beside(Code::LinkWasDown, 2000, "mlx5_1: Link DOWN"),
            both[1..]
        );
    }

    #[test]
    fn ports_that_the_watch_saw_fail_together_are_not_blamed() {
        let clues = ["n1", "n2", "n3"].map(|node| (node, watched(Clue::PORT_FLAPPING)));
        assert_eq!(findings_of(&clues), ["ports-failed-together n1 n2 n3"]);
        assert_eq!(
            findings_of(&clues[..2]),
            ["port-flapping n1/mlx5_1 n2/mlx5_1"]
        );
    }

    #[test]
    fn dropped_repeats_are_counted_and_raise_no_alarm() {
        let mut dropped = clue(Clue::CONTEXT, 1, "", None);
        dropped.values.insert(Clue::DROPPED.into(), "400".into());
        let report = report_on(Fact::Clue(dropped), 2);
        assert_eq!(report.cause, Cause::None);
        let problem = report.sources[0].problem.as_ref().unwrap();
        assert!(problem.contains("dropped 800 repeats"), "{problem}");
    }

    #[test]
    fn a_history_that_the_coordinator_cut_short_is_not_called_clean() {
        let window = || Fact::Telemetry(Default::default());
        assert_eq!(report_on(window(), MAX_HISTORY - 1).cause, Cause::None);
        let report = report_on(window(), MAX_HISTORY);
        assert_eq!(report.findings[0].code, Code::LogUnreadable.id());
    }
}
