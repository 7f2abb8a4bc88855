//! Tests of the comparison of two burn-ins.

use super::*;
use crate::Code;
use crate::fixture::report;
use crate::fleet_state::network_fixture::Fleet;

const STRAGGLING: &str = "a/gpu0 speed:50; b/gpu0 speed:100; c/gpu0 speed:100; d/gpu0 speed:100";

fn ids(changes: &[Change]) -> Vec<&str> {
    changes.iter().map(|change| change.id.as_str()).collect()
}

#[test]
fn tells_what_broke_was_mended_slowed_or_went_untested() {
    let before = report(
        "a/gpu0 speed:100; b/gpu0 slowed:50; c/gpu0 speed:100; d/gpu0 ok; e/gpu0 too-hot; \
         f/gpu0 speed:100; g/gpu0 ok",
    );
    let after = report(
        "a/gpu0 lost; b/gpu0 ok; c/gpu0 speed:80; d/gpu0 cancelled; e/gpu0 too-hot; \
         f/gpu0 speed:95",
    );
    let found = diff(&before, &after, 10.0);
    assert_eq!(ids(&found.broke), ["a/gpu0"]);
    assert_eq!(ids(&found.mended), ["b/gpu0"]);
    assert_eq!(ids(&found.slowed), ["c/gpu0"]);
    assert_eq!(ids(&found.not_retested), ["d/gpu0"]);
    assert_eq!(ids(&found.still_unwell), ["e/gpu0"]);
    assert_eq!(found.unchanged, 1);
    assert_eq!(found.left_out, 1);
    assert_eq!(found.cause(), Cause::Hardware);
    assert_eq!(
        found.slowed[0].text,
        "march 20% slower, from 100 to 80 GB/s"
    );
    assert_eq!(diff(&after, &after, 10.0).cause(), Cause::None);
}

#[test]
fn a_straggler_that_passes_alone_is_not_mended() {
    let found = diff(&report(STRAGGLING), &report("a/gpu0 speed:50"), 10.0);
    assert!(found.mended.is_empty());
    assert_eq!(ids(&found.not_retested), ["a/gpu0"]);
}

#[test]
fn a_mended_card_is_not_said_to_be_slow() {
    let before = report(STRAGGLING);
    let after = report(&STRAGGLING.replace("speed:50", "speed:100"));
    let summary = &before.findings[0].summary;
    assert_eq!(
        diff(&before, &after, 10.0).mended[0].text,
        format!("This finding is gone. The earlier run said: \"{summary}\"")
    );
}

#[test]
fn a_card_is_missing_only_from_a_run_that_took_its_whole_node() {
    let mut before = report("a/gpu0 ok; a/gpu1 ok");
    before.devices[1].pci_address = Some("0000:28:00.0".into());
    let mut after = report("a/gpu0 ok");
    assert_eq!(ids(&diff(&before, &after, 10.0).not_retested), ["a/gpu1"]);

    after.scope.as_mut().unwrap().partial = Some(true);
    let found = diff(&before, &after, 10.0);
    assert!(found.not_retested.is_empty());
    assert_eq!(found.left_out, 1);
}

#[test]
fn a_port_a_node_or_a_leaf_is_mended_only_by_the_traffic_that_showed_its_fault() {
    let fleet = Fleet::new();
    let sound = fleet.draft("tcp across").report;
    for (culprit, code) in [
        ("n2/eth1", Code::PortSlow),
        ("n2", Code::NodePortsFaulty),
        ("a", Code::UplinkFaulty),
    ] {
        let faulty = fleet
            .draft("tcp across")
            .blaming(culprit, code, Verdict::Suspect)
            .report;
        let worse = diff(&sound, &faulty, 10.0);
        let list = if culprit == "a" {
            &worse.slowed
        } else {
            &worse.broke
        };
        assert!(ids(list).contains(&culprit), "{culprit}");
        assert!(ids(&diff(&faulty, &sound, 10.0).mended).contains(&culprit));

        let capped = diff(&faulty, &fleet.draft("tcp across").capped(1.0).report, 10.0);
        assert!(capped.mended.is_empty() && ids(&capped.not_retested).contains(&culprit));
        for other in ["gpu", "rdma across"] {
            assert!(
                diff(&faulty, &fleet.draft(other).report, 10.0)
                    .mended
                    .is_empty()
            );
        }
    }
}

#[test]
fn a_port_is_slower_only_at_the_same_cap_and_gone_only_from_a_rail_that_was_tested() {
    let mut fleet = Fleet::new();
    let before = fleet.draft("tcp rdma").report;
    fleet.ports_of("n3").remove(0);
    fleet.ports_of("n4")[0].name = "ens5".into();
    let mut after = fleet.draft("tcp");
    after.report.devices[0].port.as_mut().unwrap().gbit_per_s = Some(45.0);

    let found = diff(&before, &after.report, 10.0);
    assert_eq!(
        found.slowed[0].text,
        "traffic 50% slower, from 90 Gbit/s to 45 Gbit/s"
    );
    assert_eq!(ids(&found.changed), ["n4/ens5", "n4/eth1"]);
    assert_eq!(ids(&found.not_retested), ["n3/eth1"]);
    assert_eq!(found.left_out, 4);
    assert!(
        diff(&before, &after.capped(45.0).report, 10.0)
            .slowed
            .is_empty()
    );
}
