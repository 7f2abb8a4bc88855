//! Tests of what each format makes of ports, switches and collectives.

use fleet_diagnosis::FlowOutcome::Lossy;
use fleet_diagnosis::{CardHistory, Report, Verb, Verdict};
use fleet_proto::{Inventory, NetworkPort, Node, network_port};
use serde_json::{Value, from_value, json};

use super::fixture::{Fabric, collective};
use crate::bundle::ReturnRequest;
use crate::fixture::{columns, one_failure};
use crate::{chat, csv, events, html, junit, lists, markdown, metrics, text};

/// A slow port, n3/eth1, and a slow uplink of leaf2.
fn two_faults() -> Report {
    let mut fabric = Fabric::with_slow_port();
    fabric.nodes = 12;
    fabric.leaf_size = Some(4);
    fabric.slow_uplink = Some(2);
    fabric.report()
}

/// The terminal's text, with single spaces between its words and columns.
fn squeezed(report: &Report) -> String {
    let out = text(report, columns(200));
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
    out.lines().map(squeeze).collect()
}

fn utf8(bytes: std::io::Result<Vec<u8>>) -> String {
    String::from_utf8(bytes.unwrap()).unwrap()
}

#[track_caller]
fn assert_has(out: &str, parts: &[&str]) {
    for part in parts {
        assert!(out.contains(part), "{part:?} is not in:\n{out}");
    }
}

#[test]
fn the_terminal_tells_a_run_of_ports_without_the_words_of_cards() {
    let out = squeezed(&two_faults());
    let expected = [
        "Suite quick (tcp), seed 1\n",
        "n3 eth1 fail 190 port-slow\nn[1-12] the other 23 pass 390\n",
        "n3 390 X 190\n",
        "leaf2 <- uplink-faulty\nn5 390 390\n",
        "3 leaf1 n3 X 49 49 49\n",
        "6 leaf2 n6 * 49 .\n",
        "Of 24 ports: 1 fail, 23 pass.",
        "2. switch leaf2: uplink-faulty",
    ];
    assert_has(&out, &expected);
    assert!(!out.contains("MEMORY") && !out.contains("device"), "{out}");
}

#[test]
fn ports_that_were_all_kept_out_do_not_break_up_the_rows_of_cards() {
    let mut report = Fabric::new(100, 2).report();
    for node in (1..=100).rev() {
        let card = crate::fixture::card(&format!("n{node}"), 0);
        report
            .devices
            .insert(2 * (node - 1), from_value(card).unwrap());
    }
    for port in report
        .devices
        .iter_mut()
        .filter(|device| device.port.is_some())
    {
        port.verdict = Verdict::Untested;
        port.reason = Some("network-blocked".into());
    }
    let out = squeezed(&report);
    let expected = [
        "n[1-100] 1 x H200 pass\n",
        "n[1-100] eth[0-1] untested 390 network-blocked\n",
        "n[1-100] ? 390 ? 390\n",
    ];
    assert_has(&out, &expected);
    assert!(out.lines().count() < 50, "{out}");
}

#[test]
fn the_pictures_fit_any_window() {
    let mut fabric = Fabric::new(100, 8);
    fabric.leaf_size = Some(4);
    fabric.slow_uplink = Some(2);
    fabric.bad_ports = (1..12).map(|number| (9 * number, 0, Lossy)).collect();
    for report in [fabric.report(), two_faults()] {
        for width in [30, 40, 72, 80] {
            let out = text(&report, columns(width));
            assert!(out.lines().all(|line| line.len() <= width.into()), "{out}");
        }
    }
    assert_has(&text(&fabric.report(), columns(40)), &["eth7"]);
}

#[test]
fn collectives_alone_are_not_told_as_no_devices() {
    let mut report = Fabric::new(0, 0).report();
    let all = json!([
        collective("n1", "clean", 470.0),
        collective("n[1-2]", "clean", 45.0)
    ]);
    report.network.as_mut().unwrap().collectives = from_value(all).unwrap();
    let expected = [
        "Suite quick (nccl)",
        "n[1-2] 16 GPUs on 2 nodes clean 45.0 1.0 GiB 2.27.5",
        "No fault found: 2 all-reduces were clean.",
    ];
    assert_has(&squeezed(&report), &expected);
    assert_has(&markdown(&report), &["| n1 | 8 GPUs | clean | 470 |"]);
    assert_has(
        &html::report(&report).unwrap(),
        &["<td>16 GPUs on 2 nodes</td>"],
    );
    assert_has(
        &utf8(junit(&report)),
        &["Nodes: n1; Group: 8 GPUs; Outcome: clean"],
    );
}

#[test]
fn the_fleets_state_has_a_map_even_of_ports_with_no_rail_or_figure() {
    let mut report = Fabric::with_slow_port().report();
    report.kind = Verb::Fleet;
    report.network = None;
    for port in &mut report.devices[1..] {
        port.port = None;
    }
    report.devices[0].port.as_mut().unwrap().rail = None;
    let expected = [
        "n1/eth0 ConnectX-7 02:00:00:00:00:01 pass",
        "eth0 eth1\n",
        "n3 ok X\n",
    ];
    assert_has(&squeezed(&report), &expected);
    assert!(!html::report(&report).unwrap().contains("id=\"pairs\""));
}

#[test]
fn the_page_and_markdown_mark_the_bad_port_and_the_leaf_and_no_partner() {
    let report = two_faults();
    let page = html::report(&report).unwrap();
    let expected = [
        r##"<a class="cell fail" href="#device=n3/eth1" title="n3/eth1: fail, port-slow, 190"##,
        r##"<a class="cell pass" href="#device=n4/eth1""##,
        "leaf2 <mark>uplink-faulty</mark>",
        "n4/eth1 to n3/eth1: slow, 190 Gbit/s, 49% of usual, round 1",
    ];
    assert_has(&page, &expected);
    assert_eq!(page.matches("\"sender blamed\"").count(), 1);
    assert_eq!(page.matches("\"switch named\"").count(), 1);

    let rows = [
        "| leaf1 | n3 | 390 | **X 190** |\n| leaf1 | n4 | 390 | 390 |\n",
        "| **leaf2: uplink-faulty** | n5 | 390 | 390 |\n",
    ];
    assert_has(&markdown(&report), &rows);
}

#[test]
fn csv_adds_its_columns_at_the_end_and_only_for_the_network() {
    let without = utf8(csv(&one_failure()));
    let old_header = without.lines().next().unwrap();
    assert!(old_header.ends_with(",wrong_values"));

    let out = utf8(csv(&two_faults()));
    assert!(out.starts_with(&format!("{old_header},link,rail,leaf,")));
    let bad_port = out.lines().find(|line| line.contains("n3/eth1")).unwrap();
    assert!(bad_port.ends_with(",ip,10.0.1.0/24,leaf1,,02:00:00:00:00:01,400,9000,190,,2,,,,"));
    let uplink = out.lines().last().unwrap();
    assert!(uplink.starts_with(",,,uplink-faulty,") && uplink.ends_with(",leaf2"));
}

#[test]
fn an_uplink_is_named_in_junit_in_chat_and_in_events_although_every_port_passes() {
    let report = two_faults();
    let expected = [
        r#"tests="25" skipped="0" failures="2""#,
        r#"name="1. switch leaf2: uplink-faulty"#,
        "n3/eth1: fail. leaf leaf1, hardware address",
        "<system-out>190 Gbit/s, latency 2.0 us</system-out>",
    ];
    assert_has(&utf8(junit(&report)), &expected);
    let message = chat::message(&report.findings, false);
    assert_has(
        message["text"].as_str().unwrap(),
        &["switch leaf2: uplink-faulty"],
    );
    assert_has(&events::report_lines(&report, 0), &[r#""event":"network""#]);
}

#[test]
fn ports_have_metrics_of_their_own_and_are_not_counted_as_cards_or_hosts() {
    let out = metrics::of_report(&two_faults(), 0);
    let port =
        r#"Hostname="n3",hostname="n3",port="eth1",link="ip",rail="10.0.1.0/24",leaf="leaf1""#;
    let expected = [
        &format!("fleetctl_port_verdict{{{port},verdict=\"fail\"}} 1\n"),
        &format!("fleetctl_port_speed_bytes_per_second{{{port}}} 23750000000\n"),
        &format!("fleetctl_port_rate_bytes_per_second{{{port}}} 50000000000\n"),
        &format!("fleetctl_port_tested_timestamp_seconds{{{port}}} 1767225660\n"),
        &format!("fleetctl_finding{{{port},code=\"port-slow\""),
        "fleetctl_finding{switch=\"leaf2\",code=\"uplink-faulty\"",
        "fleetctl_ports{verdict=\"pass\"} 23\n",
        "fleetctl_devices{verdict=\"pass\"} 0\n",
    ];
    assert_has(&out, &expected);
    assert!(!metrics::of_report(&one_failure(), 0).contains("fleetctl_port"));

    let mut unlisted = one_failure();
    unlisted.findings[0].devices = vec!["n1/gpunet0".into()];
    let labels = r#"fleetctl_finding{Hostname="n1",hostname="n1",port="gpunet0",code"#;
    assert_has(&metrics::of_report(&unlisted, 0), &[labels]);
}

#[test]
fn the_list_of_nodes_has_a_column_of_ports_only_if_there_are_some() {
    let port = |name: &str, up| NetworkPort {
        name: name.into(),
        link: network_port::Link::Infiniband.into(),
        up,
        mbit_per_s: 400_000,
        ..NetworkPort::default()
    };
    let node = |network_ports| Node {
        inventory: Some(Inventory {
            node: "n1".into(),
            network_ports,
            ..Inventory::default()
        }),
        ..Node::default()
    };
    let nodes = [node(vec![
        port("a", true),
        port("b", true),
        port("c", false),
    ])];
    let out = lists::nodes_text(&nodes, "1", columns(200));
    assert_has(
        &out,
        &["PORTS", "2 x 400G infiniband, 1 x infiniband (down)"],
    );
    let listed = &lists::nodes_json(&nodes, "1")[0]["ports"][2];
    assert_eq!(
        [&listed["id"], &listed["up"]],
        [&json!("n1/c"), &json!(false)]
    );
    assert!(!lists::nodes_text(&[node(Vec::new())], "1", columns(200)).contains("PORTS"));
}

#[test]
fn a_ports_history_and_return_request_speak_of_a_port() {
    let history = json!({
        "uuid": "", "device": "n3/eth1", "port": "ip", "events": [], "jobs": 0,
        "failed_jobs": 0, "incidents": 1, "repeat_offender": false,
    });
    let history: CardHistory = from_value(history).unwrap();
    let out = crate::history_text(&history, columns(100));
    assert!(out.starts_with("Port n3/eth1 (ip)\n"), "{out}");
    assert!(
        out.ends_with("This port has been found faulty once.\n"),
        "{out}"
    );
    assert_has(
        &html::served::card_history(&history),
        &["History of the port n3/eth1"],
    );

    let report = Fabric::with_slow_port().report();
    let request = ReturnRequest {
        history: &history,
        report: &report,
        card: &report.devices[5],
        node: None,
        bug_report: None,
        is_cleared: false,
    };
    let cover = request.cover();
    assert_has(
        &cover,
        &[
            "# Return request: n3/eth1",
            "| 1 | n4/eth1 | pass | slow | 190 | 190 |",
        ],
    );
    assert!(
        !cover.contains("Xid") && !cover.contains("nvidia"),
        "{cover}"
    );
}

/// Puts `text` before each name of a node, port, leaf or rail.
fn poison(value: &mut Value, text: &str) {
    const NAMES: [&str; 10] = [
        "id",
        "node",
        "nodes",
        "devices",
        "switches",
        "ports",
        "leaf",
        "rail",
        "name",
        "hardware_address",
    ];
    match value {
        Value::String(name) => {
            *name = format!("{text}{}", name.replace("/eth", &format!("/{text}")))
        }
        Value::Array(items) => items.iter_mut().for_each(|item| poison(item, text)),
        Value::Object(fields) => {
            for (key, field) in fields {
                if !field.is_string() || NAMES.contains(&key.as_str()) {
                    poison(field, text);
                }
            }
        }
        _ => {}
    }
}

#[test]
fn hostile_names_stay_text_in_every_format() {
    let mut large = Fabric::new(100, 2);
    large.leaf_size = Some(2);
    large.slow_uplink = Some(2);
    large.bad_ports = vec![(3, 1, Lossy)];
    for report in [two_faults(), large.report()] {
        let mut report = json!(report);
        report["network"]["collectives"] = json!([collective("n[1-2]", "failed", 1.0)]);
        poison(&mut report, "=<img \"x\">|\x1b[2J\n界");
        let report: Report = from_value(report).unwrap();

        let page = html::report(&report).unwrap();
        assert_has(&page, &["id=\"pairs\"", "&lt;img &quot;x&quot;&gt;"]);
        let xml = utf8(junit(&report));
        let ticket = markdown(&report);
        let table = utf8(csv(&report));
        let gauges = metrics::of_report(&report, 0);
        for out in [
            &page,
            &xml,
            &ticket,
            &table,
            &gauges,
            &text(&report, columns(40)),
        ] {
            assert!(!out.contains('\x1b') && !out.contains("\n界"), "{out}");
        }
        assert!(!page.contains("<img") && !xml.contains("<img"));
        assert!(
            !ticket.contains("=<img") && !ticket.contains(">|"),
            "{ticket}"
        );
        assert!(
            !table.contains(",\"=") && !table.contains("\n\"="),
            "{table}"
        );
        assert!(!gauges.contains(" \"x\""), "{gauges}");
    }
}

#[test]
#[ignore = "slow"]
fn ten_thousand_nodes_stay_small_and_every_culprit_is_on_the_map() {
    let mut fabric = Fabric::new(10_000, 8);
    fabric.leaf_size = Some(32);
    fabric.slow_uplink = Some(57);
    fabric.bad_ports = (1..=20)
        .map(|number| (487 * number, number % 8, Lossy))
        .collect();
    let report = fabric.report();
    let ticket = markdown(&report);
    let page = html::report(&report).unwrap();
    assert!(ticket.len() < 16 << 10 && page.len() < 4 << 20);
    assert!(text(&report, columns(100)).lines().count() < 250);
    for (node, rail, _) in fabric.bad_ports {
        assert!(page.contains(&format!("\"cell fail\" href=\"#device=n{node}/eth{rail}\"")));
    }
    assert_eq!(ticket.matches("**X 190**").count(), 20);
    assert_has(&ticket, &["**leaf57: uplink-faulty**"]);
}
