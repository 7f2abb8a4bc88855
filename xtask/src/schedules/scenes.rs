//! Chosen schedules, each with its right ending.

use fleet_diagnosis::Cause;

use super::*;

/// Every node has been sent its card's test.
async fn under_load(nodes: usize) -> World {
    let mut world = World::with_a_run(nodes).await;
    for node in 0..nodes {
        world.hear(node, usize::MAX);
        world.work(node, usize::MAX);
        world.deliver(node, usize::MAX, false).await;
    }
    world.wait(2000).await;
    (0..nodes).for_each(|node| world.hear(node, usize::MAX));
    world
}

#[tokio::test]
async fn a_node_that_falls_silent_is_told_from_a_network_that_fails_and_from_an_agent_that_dies() {
    for (gone, silent, code, cause) in [
        (1, true, "node-went-silent", Cause::Undetermined),
        (3, true, "nodes-cut-off", Cause::Environment),
        (1, false, "node-unreachable", Cause::Undetermined),
    ] {
        let mut world = under_load(3).await;
        for node in 0..gone {
            world.cut(node, 0, silent).await;
        }
        let findings = world.calm(gone..3).await.findings;
        assert_eq!(
            (
                findings.len(),
                &*findings[0].code,
                findings[0].cause,
                findings[0].nodes.len()
            ),
            (1, code, cause, gone)
        );
    }
}

#[tokio::test]
async fn a_reboot_under_load_is_evidence_and_a_spool_outlives_its_agent() {
    let mut world = under_load(3).await;
    let mut random = Rng::with_seed(1);
    world.work(1, usize::MAX);
    world.write_spool(1, None);
    for node in [0, 1] {
        world.nodes[node].wire.as_mut().unwrap().up.clear();
        world.crash_agent(node, &mut random).await;
        world.nodes[node].inventory.boot_id = "another".into();
    }
    let report = world.calm(0..3).await;
    assert_eq!(
        (&*report.findings[0].code, &report.findings[0].nodes[..]),
        ("node-went-down", &["n00000".to_owned()][..])
    );
    assert_eq!(
        report
            .devices
            .iter()
            .map(|card| card.verdict)
            .collect::<Vec<_>>(),
        [Verdict::Untested, Verdict::Pass, Verdict::Pass]
    );
}

#[tokio::test]
async fn the_last_node_to_return_from_a_partition_is_not_singled_out() {
    let mut world = under_load(3).await;
    for node in 0..3 {
        world.cut(node, 0, true).await;
    }
    assert_eq!(world.calm(1..3).await.findings[0].code, "nodes-cut-off");
}

#[tokio::test]
async fn an_agent_cannot_speak_as_the_coordinator() {
    let mut world = under_load(1).await;
    for task in world.started.clone() {
        let forged = Event {
            sequence: 900,
            earlier_start_id: format!("coordinator/{task}"),
            earlier_sequence: 1,
            ..Event::default()
        };
        world
            .step(vec![Request::Event(Box::new(Incoming::new(
                "n00000", "first", forged,
            )))])
            .await;
    }
    world.cut(0, 0, false).await;
    assert_eq!(world.calm(0..0).await.findings[0].code, "node-unreachable");
}

#[tokio::test]
async fn a_node_that_was_not_in_the_plan_is_never_loaded() {
    let mut world = World::new(2, Vec::new()).await;
    world.cut(1, 0, false).await;
    world.start("all").await;
    world.crash_coordinator().await;
    let report = world.calm(0..2).await;
    assert_eq!(
        (report.devices[1].verdict, world.nodes[1].agent.seen.len()),
        (Verdict::Untested, 0)
    );
}

/// Run 1 has begun on the second node, and run 2 waits for room on the third.
async fn one_node_at_a_time() -> World {
    let mut world = World::new(
        3,
        vec![Limit {
            nodes: 1,
            ..Limit::default()
        }],
    )
    .await;
    world.start("n00001").await;
    world.start("n00002").await;
    world.wait(2000).await;
    world
}

#[tokio::test]
async fn a_cancelled_node_that_is_out_of_touch_counts_until_its_lease_is_over() {
    let mut world = one_node_at_a_time().await;
    world.cut(1, 0, true).await;
    world
        .step(vec![Request::Cancel {
            run: ids::RunId(1),
            actor: String::new(),
            reply: oneshot::channel().0,
        }])
        .await;
    for (milliseconds, tasks) in [(2000, 0), (2000, 0), (60_000, 1)] {
        world.wait(milliseconds).await;
        world.hear(2, usize::MAX);
        assert_eq!(world.nodes[2].agent.seen.len(), tasks);
    }
}

#[tokio::test]
async fn a_surveyed_node_keeps_its_room_from_an_older_run() {
    let mut world = World::new(
        3,
        vec![Limit {
            nodes: 1,
            ..Limit::default()
        }],
    )
    .await;
    // Its stagger keeps run 1 from its second node until run 2 has the room.
    world.stagger_ms = 60_000;
    world.start("n[00000-00001]").await;
    world.start("n00002").await;
    while world.nodes[2].agent.seen.is_empty() {
        world.work(0, usize::MAX);
        world.deliver(0, usize::MAX, false).await;
        world.wait(1000).await;
        [0, 2]
            .into_iter()
            .for_each(|node| world.hear(node, usize::MAX));
    }
    world.wait(100_000).await;
    world.work(2, usize::MAX);
    world.now += Duration::from_secs(2);
    world.deliver(2, usize::MAX, false).await;
    [1, 2]
        .into_iter()
        .for_each(|node| world.hear(node, usize::MAX));
    assert_eq!(
        [1, 2].map(|node| world.nodes[node].agent.seen.len()),
        [0, 2]
    );
}

#[tokio::test]
async fn a_large_runs_readings_wait_with_their_agent_until_their_bundle_is_stored() {
    let mut world = under_load(1).await;
    world.has_bundles = true;
    let stored_before = world.stored_marks().await.len();
    assert_eq!(world.schema().await, 1, "the first release can open it");

    world.work(0, 3);
    world.deliver(0, usize::MAX, false).await;
    world.wait(1000).await;
    world.hear(0, usize::MAX);
    assert!(!world.nodes[0].outbox.is_empty());
    assert_eq!(world.stored_marks().await.len(), stored_before);

    world.wait(5000).await;
    world.hear(0, usize::MAX);
    assert!(world.nodes[0].outbox.is_empty());
    assert_eq!(world.stored_marks().await.len(), stored_before + 3);
    assert_eq!(world.schema().await, 2, "the first release refuses it");

    world.store.close().await;
    world.store = Store::open(&world.settings.database).await.unwrap();
    world.crash_coordinator().await;
    let report = world.calm(0..1).await;
    let readings = report.devices[0].telemetry.as_ref().unwrap();
    assert_eq!(readings.series.seconds.len(), fake_node::WINDOWS);
}
