//! Tests of the comparison of two burn-ins.

use super::*;
use crate::fixture::report;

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
