//! Tests of how the map, the matrix and the table of collectives are laid out.

use std::collections::BTreeSet;

use fleet_diagnosis::FlowOutcome::{Clean, Lossy, NotRun, Slow, WrongData};
use fleet_diagnosis::{Report, Verdict};

use super::fixture::{Fabric, collective, uplink_finding};
use super::map::Map;
use super::matrix::{Matrix, matrices};
use super::{axis, collectives, map};

const MAP_ROOM: map::Room = map::Room {
    nodes: 8,
    leaves: 4,
};
const MATRIX_ROOM: axis::Room = axis::Room {
    ports: 8,
    troubled: 4,
    named_leaves: 2,
    sound: 4,
};

/// Each row of the map as "leaf|nodes|cell|cell".
fn map_lines(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for block in Map::of(report, MAP_ROOM).unwrap().blocks {
        for row in &block.rows {
            let cells: Vec<_> = row.cells.iter().map(map::Cell::text).collect();
            lines.push(format!(
                "{}|{}|{}",
                block.title,
                row.label(),
                cells.join("|")
            ));
        }
    }
    lines
}

/// Each row of a matrix as its name and its signs, with `_` where there was no flow.
fn matrix_lines(matrix: &Matrix<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    for (from, line) in matrix.lines.iter().enumerate() {
        let cells = (0..matrix.lines.len()).map(|to| matrix.cells.get(&(from, to)));
        let signs: Vec<_> = cells
            .map(|cell| cell.map_or("_".into(), |cell| cell.sign().0))
            .collect();
        let blame = if matrix.is_blamed(line) { "!" } else { "" };
        lines.push(format!(
            "{}{blame}: {}",
            line.description(),
            signs.join(" ")
        ));
    }
    lines
}

fn three_leaves() -> Fabric {
    Fabric {
        leaf_size: Some(8),
        ..Fabric::new(24, 2)
    }
}

#[test]
fn a_bad_port_is_a_row_and_a_column_and_only_it_is_blamed() {
    let mut report = Fabric::with_slow_port().report();
    let map = ["|n1|390|390", "|n2|390|390", "|n3|390|X 190", "|n4|390|390"];
    assert_eq!(map_lines(&report), map);

    // What n3 sent to n4 arrived at full speed.
    let mut flows = report.network.as_mut().unwrap().flows.iter_mut();
    let flow = flows.find(|flow| flow.ports == ["n3/eth1", "n4/eth1"]);
    flow.unwrap().gbit_per_s[0] = Some(391.0);
    let matrices = matrices(&report, MATRIX_ROOM);
    let pairs = [
        "n1/eth1: _ . 49 .",
        "n2/eth1: . _ 49 _",
        "n3/eth1!: 49 49 _ 99",
        "n4/eth1: . _ 49 _",
    ];
    assert_eq!(matrix_lines(&matrices[0]), pairs);
    assert!(!matrices[1].is_troubled());
}

#[test]
fn a_named_leaf_is_marked_only_on_the_rail_where_it_is_slow() {
    let mut fabric = three_leaves();
    fabric.slow_uplink = Some(2);
    let report = fabric.report();
    let matrices = matrices(&report, MATRIX_ROOM);
    let slow = [
        "8 ports of leaf1: . 49 .",
        "8 ports of leaf2!: 49 . 49",
        "8 ports of leaf3: . 49 .",
    ];
    assert_eq!(matrix_lines(&matrices[0]), slow);
    assert_eq!(matrix_lines(&matrices[1])[1], "8 ports of leaf2: . . .");

    let blocks = Map::of(&report, MAP_ROOM).unwrap().blocks;
    let findings: Vec<_> = blocks.iter().map(|block| block.finding).collect();
    assert_eq!(findings, [None, Some("uplink-faulty"), None]);
}

#[test]
fn a_flow_that_was_slow_by_chance_does_not_colour_its_leaf_but_wrong_data_does() {
    let within_first_leaf = |outcome| {
        let mut report = three_leaves().report();
        report.network.as_mut().unwrap().flows[0].outcome = outcome;
        let matrices = matrices(&report, MATRIX_ROOM);
        let cell = &matrices[0].cells[&(0, 0)];
        (cell.outcome, cell.sign().0, cell.details())
    };
    let details = "1 slow, 3 clean, 390 Gbit/s, 100% of usual";
    assert_eq!(within_first_leaf(Slow), (Clean, ":".into(), details.into()));
    assert_eq!(within_first_leaf(WrongData).0, WrongData);
    assert_eq!(within_first_leaf(NotRun).1, ".");
}

#[test]
fn a_flow_that_crawled_or_did_not_run_is_not_drawn_as_any_clean_one() {
    let mut report = Fabric::new(2, 1).report();
    report.network.as_mut().unwrap().flows[0].gbit_per_s[0] = Some(100.0);
    let crawled = matrix_lines(&matrices(&report, MATRIX_ROOM)[0]);
    assert_eq!(crawled, ["n1/eth0: _ ~", "n2/eth0: . _"]);

    report.network.as_mut().unwrap().flows[0].outcome = NotRun;
    let matrices = matrices(&report, MATRIX_ROOM);
    assert_eq!(matrix_lines(&matrices[0]), ["n1/eth0: _ -", "n2/eth0: - _"]);
}

#[test]
fn a_large_map_keeps_its_culprits_and_its_named_leaf_and_folds_the_rest() {
    let fabric = Fabric {
        leaf_size: Some(10),
        bad_ports: vec![(42, 1, Lossy)],
        slow_uplink: Some(9),
        ..Fabric::new(200, 2)
    };
    let expected = [
        "leaf5|n42|390|X 190",
        "leaf5|n[41,43-50]|390|390",
        "leaf9|n[81-90]|390|390",
        "18 leaves|180 nodes|390|390",
    ];
    assert_eq!(map_lines(&fabric.report()), expected);
}

/// A fleet of a random size, in which a random share of the ports and leaves is in trouble.
fn random_report(seed: u64) -> Report {
    let mut state = seed;
    let mut below = |limit: usize| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let mut fabric = Fabric::new(2 + below(150), 1 + below(5));
    fabric.leaf_size = [None, Some(1), Some(4), Some(32)][below(4)];
    let mut report = fabric.report();
    let one_in = [1, 3, 20, 300][below(4)];
    for port in &mut report.devices {
        if below(one_in) == 0 {
            port.verdict = [Verdict::Fail, Verdict::Suspect, Verdict::Untested][below(3)];
        }
    }
    for _ in 0..below(8) {
        let finding = uplink_finding(&format!("leaf{}", 1 + below(8)));
        report
            .findings
            .push(serde_json::from_value(finding).unwrap());
    }
    report
}

#[test]
fn any_map_is_small_and_has_every_port_and_puts_no_sound_node_with_a_culprit() {
    for seed in 0..200 {
        let report = random_report(seed);
        let named = super::NamedLeaves::of(&report);
        let mut shown = Vec::new();
        let mut rows = 0;
        for block in Map::of(&report, MAP_ROOM).unwrap().blocks {
            for row in block.rows {
                let ports: Vec<_> = row.cells.iter().flat_map(|cell| &cell.ports).collect();
                let as_bad = ports.iter().filter(|port| port.verdict == row.verdict);
                let as_bad: BTreeSet<_> = as_bad.map(|port| &port.node).collect();
                assert_eq!(as_bad.len(), row.nodes.len(), "seed {seed}");
                assert!(ports.iter().all(|port| named.code(port) == block.finding));
                shown.extend(ports.iter().map(|port| port.id.clone()));
                rows += 1;
            }
        }
        assert!(rows <= 5 * MAP_ROOM.nodes, "seed {seed}: {rows} rows");
        assert_eq!(shown.len(), report.devices.len(), "seed {seed}");
        assert_eq!(BTreeSet::from_iter(shown).len(), report.devices.len());
    }
}

#[test]
fn any_matrix_is_small_and_has_every_port_and_puts_no_sound_port_with_a_culprit() {
    for seed in 0..200 {
        let report = random_report(seed);
        let mut shown = 0;
        for matrix in matrices(&report, MATRIX_ROOM) {
            assert!(matrix.lines.len() <= 11, "seed {seed}");
            for line in &matrix.lines {
                let sort = |verdict| (super::is_culprit(verdict), verdict == Verdict::Pass);
                let mut ports = line.ports.iter();
                assert!(
                    ports.all(|port| sort(port.verdict) == sort(line.verdict)),
                    "seed {seed}"
                );
                shown += line.ports.len();
            }
        }
        assert_eq!(shown, report.devices.len(), "seed {seed}");
    }
}

#[test]
fn columns_stay_few_when_rails_and_names_are_many() {
    let titles = |report: &Report| -> Vec<String> {
        let columns = Map::of(report, MAP_ROOM).unwrap().columns.into_iter();
        columns.map(|column| column.title).collect()
    };
    let mut report = Fabric::new(40, 2).report();
    for (index, port) in report.devices.iter_mut().enumerate() {
        port.port.as_mut().unwrap().rail = Some(format!("subnet{index}"));
    }
    assert_eq!(titles(&report), ["eth0", "eth1"]);
    for (index, port) in report.devices.iter_mut().enumerate() {
        port.id = format!("{}/enx{index}", port.node);
    }
    assert_eq!(titles(&report), ["port 1", "port 2"]);

    let mut renamed = Fabric::new(2, 2).report();
    renamed.devices[0].id = "n1/ens5".into();
    assert_eq!(titles(&renamed), ["10.0.0.0/24", "10.0.1.0/24"]);
}

#[test]
fn many_clean_collectives_share_a_row_and_a_bad_one_has_its_own() {
    let mut all = vec![collective("n[1-2]", "clean", 45.0)];
    for node in 1..=100 {
        let (outcome, speed) = if node == 9 {
            ("slow", 120.0)
        } else {
            ("clean", 370.0)
        };
        all.push(collective(
            &format!("n{node}"),
            outcome,
            speed + f64::from(node),
        ));
    }
    let mut report = Fabric::new(2, 1).report();
    report.network.as_mut().unwrap().collectives = serde_json::from_value(all.into()).unwrap();
    let rows = collectives::rows(&report);
    let rows: Vec<_> = rows.iter().map(|row| row.cells[..4].join("|")).collect();
    let expected = [
        "n9|8 GPUs|slow|129",
        "n[1-8,10-100]|99 x 8 GPUs|clean|371 to 470",
        "n[1-2]|16 GPUs on 2 nodes|clean|45.0",
    ];
    assert_eq!(rows, expected);
}
