//! The lines of evidence that a finding about the network cites.

use fleet_proto::text;

use crate::FlowOutcome;
use crate::network::{Conclusion, FlowIndex, Memory, NetworkTest, PortIndex, Symptom};

/// A worker's own words on a flow are cut to this length.
const LONGEST_DETAIL: usize = 360;

/// The flows or the readings that show a fault.
pub(super) fn lines(test: &NetworkTest<'_>, conclusion: &Conclusion) -> Vec<String> {
    if let Some(readings) = readings(test, conclusion) {
        return readings;
    }
    let mut flows = conclusion.flows.clone();
    for &port in &conclusion.ports {
        flows.extend(&test.standings[port].flows);
    }
    flows.sort_unstable();
    flows.dedup();
    // What went wrong comes first, in case the list is cut short.
    flows.sort_by_key(|&flow| test.outcomes[flow] == FlowOutcome::Clean);
    flows.into_iter().map(|flow| of_flow(test, flow)).collect()
}

/// The evidence for a fault that the ports themselves report, and no flow.
fn readings(test: &NetworkTest<'_>, conclusion: &Conclusion) -> Option<Vec<String>> {
    let reading: fn(&NetworkTest<'_>, PortIndex) -> String = match conclusion.symptom {
        Symptom::Down => |_, _| "no link".into(),
        Symptom::OddMtu => |test, port| format!("MTU {}", test.layout.ports[port].facts.mtu),
        Symptom::LowRate => |test, port| {
            let mbit_per_s = test.layout.ports[port].facts.mbit_per_s;
            format!("a link of {}", text::bit_rate(mbit_per_s as f64 / 1000.0))
        },
        Symptom::CountsErrors => counted_errors,
        _ => return None,
    };
    let line =
        |&port: &PortIndex| format!("{}: {}", test.layout.ports[port].id, reading(test, port));
    Some(conclusion.ports.iter().map(line).collect())
}

fn counted_errors(test: &NetworkTest<'_>, port: PortIndex) -> String {
    let mut errors: u64 = 0;
    let mut link_downs: u64 = 0;
    for (flow, _) in test.flows_of(port) {
        let rise = flow.end_of(port).rise();
        errors = errors.saturating_add(rise.errors.unwrap_or(0));
        link_downs = link_downs.saturating_add(rise.link_downs.unwrap_or(0));
    }
    format!(
        "counted {}, and lost its link {}",
        text::count(errors, "error"),
        text::count(link_downs, "time")
    )
}

/// As in "round 2, n1/eth1 and n3/eth1: 9.4 Gbit/s there and 380 Mbit/s back, where ...".
fn of_flow(test: &NetworkTest<'_>, index: FlowIndex) -> String {
    let flow = &test.flows[index];
    let [first, second] = flow.ports().map(|port| &test.layout.ports[port].id);
    let mut parts = Vec::new();
    for (memory, from) in [(Memory::Host, ""), (Memory::Gpu, " from GPU memory")] {
        if let [Some(there), Some(back)] = [0, 1].map(|sender| flow.gbit_per_s(memory, sender)) {
            let [there, back] = [there, back].map(text::bit_rate);
            parts.push(format!("{there} there and {back} back{from}"));
        }
        let wrong = flow.wrong(memory);
        if wrong > 0 {
            parts.push(format!("{}{from}", text::count(wrong, "wrong word")));
        }
    }
    if test.outcomes[index] == FlowOutcome::Slow {
        let usual = text::bit_rate(test.usual_gbit_per_s(flow));
        parts.push(format!("where like flows reach {usual}"));
    }
    if let Some(share) = flow.worst_loss().filter(|&share| share >= 0.000_05) {
        parts.push(format!("{:.2}% of packets sent again", 100.0 * share));
    }
    let of_results = flow.results().map(|result| &result.detail);
    let of_endings = flow
        .ends
        .iter()
        .filter_map(|end| Some(&end.own_failure()?.detail));
    if let Some(detail) = of_results
        .chain(of_endings)
        .find(|detail| !detail.is_empty())
    {
        parts.push(text::shorten(detail, LONGEST_DETAIL));
    }
    if parts.is_empty() {
        parts.push("it did not run".into());
    }
    let round = flow.pairing.round;
    format!("round {round}, {first} and {second}: {}", parts.join(", "))
}
