//! The fold of a link's step, in the orders in which its observations can come.

use fleet_proto::ending::Kind;
use fleet_proto::task::Work;
use fleet_proto::{Ending, FarEnd, Gpu, Member, Ready, Stress, TelemetryWindow, WatchFarEnd};

use super::*;

fn empty_run() -> Evidence {
    let node = |name: &str| Inventory {
        node: name.into(),
        ..Inventory::default()
    };
    Evidence::new([node("a"), node("b")])
}

/// The members `near` and `far`, for the link between a/gpu0 and a/gpu1.
fn link_step() -> [Task; 2] {
    let card = |index| Gpu {
        index,
        ..Gpu::default()
    };
    let member = |id: &str, index, work| Task {
        id: id.into(),
        node: "a".into(),
        devices: vec![format!("a/gpu{index}")],
        member: Some(Box::new(Member {
            step: "near".into(),
            index,
            count: 2,
            passive: index == 1,
        })),
        work: Some(work),
        ..Task::default()
    };
    let stress = Stress {
        gpu: Some(card(0)),
        peer: Some(Box::new(card(1))),
        ..Stress::default()
    };
    [
        member("near", 0, Work::Stress(stress)),
        member(
            "far",
            1,
            Work::WatchFarEnd(WatchFarEnd { gpu: Some(card(1)) }),
        ),
    ]
}

fn with_link_step() -> Evidence {
    let mut evidence = empty_run();
    for task in link_step() {
        evidence.add_task(task);
    }
    evidence
}

fn say(evidence: &mut Evidence, node: &str, task: &str, fact: Fact) -> bool {
    let observation = Observation {
        task: task.into(),
        fact: Some(fact),
        ..Observation::default()
    };
    evidence.observe(node, &observation).is_some()
}

fn ready(address: &str) -> Fact {
    Fact::Ready(Ready {
        address: address.into(),
    })
}

fn ended(kind: Kind) -> Fact {
    Fact::Ending(Ending::new(kind, ""))
}

fn state(evidence: &Evidence) -> StepState {
    evidence.step("near").unwrap().state()
}

#[test]
fn a_step_runs_once_all_are_ready_and_is_forgotten_once_all_have_ended() {
    let mut evidence = with_link_step();
    let [near, far] = link_step();
    assert_eq!(evidence.open_tasks("a"), [&near, &far]);

    say(&mut evidence, "a", "far", ready("y"));
    assert_eq!(state(&evidence), StepState::Gathering);
    say(&mut evidence, "a", "near", ready("x"));
    assert_eq!(
        state(&evidence),
        StepState::Running(vec!["x".into(), "y".into()])
    );

    say(&mut evidence, "a", "near", ended(Kind::Completed));
    assert_eq!(state(&evidence), StepState::Completed);
    assert_eq!(evidence.open_tasks("a"), [&far]);
    assert!(
        evidence.nodes["a"].is_working(),
        "the far card is still held"
    );

    say(&mut evidence, "a", "far", ended(Kind::Completed));
    assert!(evidence.step("near").is_none());
    assert!(!evidence.nodes["a"].is_working());
}

#[test]
fn a_member_that_ends_without_doing_its_part_breaks_the_step() {
    for kind in [Kind::Busy, Kind::Completed] {
        let mut evidence = with_link_step();
        say(&mut evidence, "a", "near", ready(""));
        say(&mut evidence, "a", "far", ended(kind));
        assert_eq!(
            state(&evidence),
            StepState::Broken,
            "{kind:?} before it was ready"
        );
    }
}

#[test]
fn a_link_ends_as_the_member_that_had_a_reason_whether_live_or_read_from_the_store() {
    use Kind::*;
    for (near, far, expected, device) in [
        (Completed, Completed, Completed, ""),
        (Hung, PartnerEnded, Hung, ""),
        (PartnerEnded, TooHot, TooHot, "a/gpu1"),
        (Completed, CardLost, CardLost, "a/gpu1"),
        (Silent, Silent, Silent, ""),
        (PartnerEnded, PartnerEnded, ToolFailed, ""),
    ] {
        let mut live = with_link_step();
        say(&mut live, "a", "far", ended(far));
        say(&mut live, "a", "near", ended(near));

        // The store gives each task with all its observations, before the next task.
        let mut stored = empty_run();
        for (task, kind) in link_step().into_iter().zip([near, far]) {
            let id = task.id.clone();
            stored.add_task(task);
            say(&mut stored, "a", &id, ended(kind));
        }

        for evidence in [live, stored] {
            let [attempt] = &evidence.nodes["a"].attempts[..] else {
                panic!("a link is one attempt");
            };
            let ending = attempt.ending.as_ref().unwrap();
            assert_eq!(attempt.task.devices, ["a/gpu0", "a/gpu1"]);
            assert_eq!((ending.kind(), &*ending.device), (expected, device));
        }
    }
}

#[test]
fn a_member_speaks_only_for_itself_from_its_own_node_and_until_it_ends() {
    let mut evidence = with_link_step();
    let window = Fact::Telemetry(TelemetryWindow {
        readings: 5,
        ..TelemetryWindow::default()
    });
    let rises = FarEnd {
        nvlink_errors: 3,
        nvlink_crc_errors: 0,
    };

    assert!(!say(&mut evidence, "b", "far", ready("")));
    say(&mut evidence, "a", "far", window.clone());
    say(&mut evidence, "a", "near", ended(Kind::Completed));
    assert!(!say(&mut evidence, "a", "near", window));
    say(&mut evidence, "a", "far", Fact::FarEnd(rises));

    let attempt = &evidence.nodes["a"].attempts[0];
    assert_eq!(attempt.telemetry.readings, 0);
    assert_eq!(attempt.far_end.as_deref(), Some(&rises));
}

#[test]
fn errors_that_the_far_card_counted_while_its_partner_was_failing_are_not_held_against_it() {
    for (near, is_kept) in [(Kind::Completed, true), (Kind::NoTelemetry, false)] {
        let mut evidence = with_link_step();
        let rises = FarEnd {
            nvlink_errors: 3,
            nvlink_crc_errors: 0,
        };
        say(&mut evidence, "a", "near", ended(near));
        say(&mut evidence, "a", "far", Fact::FarEnd(rises));
        say(&mut evidence, "a", "far", ended(Kind::PartnerEnded));
        assert_eq!(evidence.nodes["a"].attempts[0].far_end.is_some(), is_kept);
    }
}
