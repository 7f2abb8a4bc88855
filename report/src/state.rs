//! What the formats share in showing the fleet's state: what each device was given and when, which
//! nodes are offline, and how a sign-off came out.

use std::collections::{BTreeMap, BTreeSet};

use fleet_diagnosis::{Device, DeviceKind, Report, SignOff, Tested, age_text};
use fleet_proto::hostlist;
use fleet_proto::text::{count, duration};

use crate::blame::name_on_node;

/// The titles of the columns that [`given_rows`] fills.
pub(crate) const GIVEN_HEADER: [&str; 5] = ["Nodes", "Devices", "Were given", "When", "Counts"];
/// Explains the table's last column.
pub(crate) const GIVEN_CAPTION: &str =
    "What each device was given. Only a pass counts, and only until the device has a fault.";

/// A longer list of tests is given as a count.
const MOST_TESTS_NAMED: usize = 3;

/// The date of a time in RFC 3339.
pub(crate) fn date_of(time: &str) -> &str {
    time.split_once('T').map_or(time, |(date, _)| date)
}

/// The tests of a burn-in, by name if they are few.
pub(crate) fn tests_of(tested: &Tested) -> String {
    if (1..=MOST_TESTS_NAMED).contains(&tested.tests.len()) {
        return tested.tests.join(", ");
    }
    match tested.test_count {
        Some(tests) => count(tests, "test"),
        None if tested.every_test => String::new(),
        None => "some of its tests".into(),
    }
}

/// What a burn-in gave a device, as in "quick (copy), 3s".
pub(crate) fn given(tested: &Tested) -> String {
    let suite = match tests_of(tested) {
        tests if tests.is_empty() => tested.suite.clone(),
        tests => format!("{} ({tests})", tested.suite),
    };
    match tested.budget_seconds {
        Some(seconds) => format!("{suite}, {}", duration((1000.0 * seconds) as u64)),
        None => format!("{suite}, budget unknown"),
    }
}

/// A device's last burn-in and its earlier passes, the newest first, each with whether it stands as
/// a pass.
fn burn_ins(device: &Device) -> impl Iterator<Item = (&Tested, bool)> {
    let is_no_pass = |last: &&Tested| device.passes.iter().all(|pass| pass.run != last.run);
    let last = device.tested.iter().filter(is_no_pass);
    // A report that an older release saved has no passes, but a device with no reason had passed.
    let last = last.map(|last| {
        (
            last,
            device.reason.is_none() && last.budget_seconds.is_none(),
        )
    });
    last.chain(device.passes.iter().map(|pass| (pass, true)))
}

/// One line for each burn-in of a device that the fleet's state remembers.
pub(crate) fn burn_in_lines(device: &Device) -> Vec<String> {
    let mut lines = Vec::new();
    for (tested, stands) in burn_ins(device) {
        let verb = if stands { "Passed" } else { "Was given" };
        let what = given(tested);
        lines.push(format!(
            "{verb} {what} in run {}, at {}",
            tested.run, tested.time
        ));
    }
    lines
}

/// Those lines, the tests that the device has never had, and why it is not signed off.
pub(crate) fn lines_of(device: &Device) -> Vec<String> {
    let mut lines = burn_in_lines(device);
    if !device.not_tested.is_empty() {
        lines.push(format!("Never had: {}", device.not_tested.join(", ")));
    }
    lines.extend(shortfall(device).map(|why| format!("Not signed off: {why}")));
    lines
}

/// Why a device is not signed off, if it is not.
pub(crate) fn shortfall(device: &Device) -> Option<&str> {
    device.sign_off.as_ref()?.shortfall.as_deref()
}

/// Devices that were given the same on one day share a row. Rows sort in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Occasion<'a> {
    date: std::cmp::Reverse<&'a str>,
    stands: bool,
    given: String,
}

/// The nodes and the runs of one row.
#[derive(Default)]
struct Sharers<'a> {
    nodes: Vec<&'a str>,
    runs: BTreeSet<u64>,
}

/// The table of what was given and when, the newest first. Only the fleet's state has one.
pub(crate) fn given_rows(report: &Report) -> Vec<[String; 5]> {
    let mut rows = BTreeMap::<(Occasion<'_>, String), Sharers<'_>>::new();
    for node in report
        .devices
        .chunk_by(|left, right| left.node == right.node)
    {
        for (occasion, (names, runs)) in occasions_of_node(node) {
            let sharers = rows.entry((occasion, hostlist::fold(names))).or_default();
            sharers.nodes.push(&node[0].node);
            sharers.runs.extend(runs);
        }
    }
    let cells = |((occasion, names), sharers): ((Occasion<'_>, String), Sharers<'_>)| {
        let runs = match sharers.runs.first() {
            Some(only) if sharers.runs.len() == 1 => format!("run {only}"),
            _ => count(sharers.runs.len(), "run"),
        };
        [
            hostlist::fold(sharers.nodes),
            names,
            occasion.given,
            format!("{}, {runs}", occasion.date.0),
            if occasion.stands { "yes" } else { "no" }.into(),
        ]
    };
    rows.into_iter().map(cells).collect()
}

/// The names of a node's devices and the runs, for each thing that any of them was given.
fn occasions_of_node(devices: &[Device]) -> BTreeMap<Occasion<'_>, (Vec<&str>, Vec<u64>)> {
    let mut occasions = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for device in devices {
        for (tested, stands) in burn_ins(device) {
            let occasion = Occasion {
                date: std::cmp::Reverse(date_of(&tested.time)),
                stands,
                given: given(tested),
            };
            let (names, runs) = occasions.entry(occasion).or_default();
            names.push(name_on_node(device));
            runs.push(tested.run);
        }
    }
    occasions
}

/// A hostlist of the nodes whose agents are not connected, if there are any.
pub(crate) fn offline_nodes(report: &Report) -> Option<String> {
    let offline = report
        .nodes
        .iter()
        .filter(|node| node.online == Some(false));
    let hostlist = hostlist::fold(offline.map(|node| &node.name));
    (!hostlist.is_empty()).then_some(hostlist)
}

/// The sentence that follows "Offline:".
pub(crate) fn offline(report: &Report) -> Option<String> {
    let nodes = offline_nodes(report)?;
    let last_seen = report
        .nodes
        .iter()
        .filter_map(|node| node.last_seen.as_ref());
    let since = last_seen
        .max()
        .map(|time| format!(", last heard from at {time}"));
    Some(format!(
        "{nodes}{}. With no agent connected, a card that has been swapped or has logged a fault \
         since then is not seen.",
        since.unwrap_or_default()
    ))
}

/// The nodes whose host a burn-in has tested.
pub(crate) fn nodes_with_tested_host(report: &Report) -> BTreeSet<&str> {
    let hosts = report.devices.iter();
    let tested = hosts.filter(|device| device.kind == DeviceKind::Host && device.tested.is_some());
    tested.map(|host| host.node.as_str()).collect()
}

/// What a sign-off required, as in "at least the suite standard in the last 30 days".
pub(crate) fn required(sign_off: &SignOff) -> String {
    let suite = match &sign_off.suite {
        Some(name) => format!("at least the suite {name}"),
        None => "a burn-in".into(),
    };
    let max_age = sign_off
        .max_age_seconds
        .map(|seconds| (1000.0 * seconds) as u64);
    let age = max_age.map(|ms| format!(" in the last {}", age_text(ms)));
    suite + &age.unwrap_or_default()
}

/// A warning for a report with no finding, if some devices passed nothing but a few chosen tests.
pub(crate) fn weak_passes(report: &Report) -> Option<String> {
    let is_weak = |device: &&Device| {
        device.tested.is_some() && !burn_ins(device).any(|(pass, stands)| stands && pass.every_test)
    };
    let weak = report.devices.iter().filter(is_weak).count();
    (weak > 0).then(|| format!("{weak} of them had only some of the quick suite's tests."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{self, columns};

    #[test]
    fn devices_that_were_given_the_same_on_one_day_share_a_row() {
        let rows = given_rows(&fixture::fleet());
        let rows: Vec<_> = rows.iter().map(|row| row.join("|")).collect();
        assert_eq!(
            rows,
            [
                "n[1-2]|gpu[0-1]|quick (copy), 3s|2026-02-01, 2 runs|yes",
                "n1|gpu[0-1]|standard (27 tests), 15m00s|2026-01-01, run 1|yes",
            ]
        );
    }

    #[test]
    fn every_format_says_what_was_given_and_when_and_what_is_offline_or_untested() {
        let report = fixture::fleet();
        let text = |bytes: std::io::Result<Vec<u8>>| String::from_utf8(bytes.unwrap()).unwrap();
        let for_people = [
            "quick (copy), 3s",
            "2026-01-01",
            "Offline:",
            "cores of n",
            "Not signed off",
        ];
        let formats = [
            (crate::text(&report, columns(200)), &for_people[..]),
            (crate::markdown(&report), &for_people),
            (crate::html::report(&report).unwrap(), &for_people),
            (text(crate::junit(&report)), &for_people),
            (crate::ocp(&report, 0), &for_people),
            (
                text(crate::csv(&report)),
                &[
                    ",quick,copy,3,\"Passed quick (copy), 3s in run 2, at 2026-02-01T00:00:00Z. Passed \
                     standard (27 tests), 15m00s in run 1, at 2026-01-01T00:00:00Z\",pulse,true,false,\
                     true,2026-01-01T00:00:00Z,,650,2,,,,0\n",
                    ",pulse,false,false,false,,it lacked 26 tests,",
                    ",81,2,2026-02-01T00:00:00Z,",
                    ",4300,4800,",
                ],
            ),
            (
                crate::events::report_lines(&report, 0),
                &[
                    r#""offline":"n2""#,
                    r#""met":false"#,
                    r#""budget_seconds":3"#,
                ],
            ),
            (
                crate::metrics::of_report(&report, 0),
                &[
                    r#"suite="standard",tests="27",budget_seconds="900",every_test="true"} 1767225600"#,
                    "fleetctl_node_online{Hostname=\"n2\",hostname=\"n2\"} 0",
                    "fleetctl_hosts_never_tested 2",
                    "fleetctl_signed_off{suite=\"standard\",max_age_seconds=\"2592000\"} 0",
                ],
            ),
        ];
        for (out, parts) in formats {
            for part in parts {
                assert!(out.contains(part), "{part} is not in {out}");
            }
        }
    }

    #[test]
    fn at_80_columns_the_devices_stay_a_table_without_their_models() {
        let mut report = fixture::fleet();
        for device in &mut report.devices {
            device.model = Some("NVIDIA A100-PCIE-40GB".into());
            device.serial = Some("1323691422709".into());
        }
        let row = "n2/gpu1  1323691422709   untested  2026-02-01, run 3  suite-not-passed\n";
        let text = crate::text(&report, columns(80));
        assert!(text.contains(row), "{text}");
    }

    #[test]
    fn the_outcome_says_what_was_signed_off_or_that_a_pass_was_of_a_few_tests() {
        let mut report = fixture::fleet();
        report.findings.clear();
        report.cause = fleet_diagnosis::Cause::None;
        report.sign_off.as_mut().unwrap().met = true;
        assert_eq!(
            crate::wording::outcome(&report),
            "Signed off: 4 devices passed at least the suite standard in the last 30 days."
        );
        report.sign_off = None;
        assert_eq!(
            crate::wording::outcome(&report),
            "No fault found: 4 devices passed. 2 of them had only some of the quick suite's tests."
        );
        assert!(crate::text(&report, columns(200)).contains("n2/gpu1            4300"));
    }
}
