//! What snapshots of running jobs show.
#![allow(clippy::unwrap_used)]

mod fixture;
mod seeded;
mod without_ranks;

use fleet_diagnosis::{Cause, Confidence, LiveEvidence, Meanings, Report, triage_live};
use fleet_proto::gap::Kind;
use fleet_proto::process_snapshot::State;
use fleet_proto::{Ending, Gap, Gpu, NodeHistory, NodeSnapshot, ending};

use self::fixture::*;

#[track_caller]
fn assert_next_step_has(report: &Report, words: &str) {
    let next_step = &report.findings[0].next_step;
    assert!(next_step.contains(words), "{next_step}");
}

#[test]
fn the_rank_outside_the_collective_is_a_suspect_and_the_next_step_is_the_experiment() {
    let mut nodes = nodes("all_reduce all_reduce | all_reduce load");
    add_cards(&mut nodes, &[100, 100, 100, 0]);
    let report = check(nodes, "Still rank-stands-apart 3 n2");
    assert_eq!(report.cause, Cause::Undetermined);
    assert_eq!(report.exclude.as_deref(), Some("n2"));
    assert_eq!(report.findings[0].jobs, ["n1:29500"]);
    assert_next_step_has(
        &report,
        "`fleetctl reproduce --suspect n2 --hang --gpus=2 --timeout=10m --trial-nodes=2 -- \
         torchrun --nproc-per-node=2 train.py` in /runs",
    );
    assert_next_step_has(&report, "`fleetctl burn-in --nodes n2 --suite standard`");
    let mut evidence = report.findings[0].evidence.iter();
    assert!(evidence.any(|line| line.text == "n2/gpu1: 0% busy"));
    let groups = &report.live.unwrap().jobs[0].groups;
    assert!(groups[0].suspect && !groups[1].suspect);
    assert_eq!(groups[1].ranks, [0, 1, 2]);
}

#[test]
fn in_a_job_on_one_node_the_experiment_suspects_the_card() {
    let mut nodes = nodes("all_reduce load all_reduce");
    add_cards(&mut nodes, &[100, 0, 100]);
    assert_next_step_has(&report(nodes), "--suspect n1/gpu1 ");
}

#[test]
fn a_backtick_in_a_jobs_command_is_escaped() {
    let mut nodes = nodes("all_reduce | load");
    let job = nodes[0].jobs[0].job.as_mut().unwrap();
    job.command.push("`reboot`".into());
    assert_next_step_has(&report(nodes), r"train.py $'\140reboot\140'`");
}

#[test]
fn a_jobs_name_cannot_put_a_command_of_its_own_into_the_next_step() {
    let mut nodes = nodes("load | load");
    for node in &mut nodes {
        node.jobs[0].launch_id = "x`, and then `reboot:1".into();
    }
    assert_next_step_has(
        &report(nodes),
        r"--live $'--job=x\140, and then \140reboot:1' --watch 2m`",
    );
}

#[test]
fn stacks_single_out_the_few_and_never_those_that_wait_for_them() {
    for (words, expected) in [
        ("all_reduce | load", "Still rank-stands-apart 1 n2"),
        ("item | item | load", "Still rank-stands-apart 2 n3"),
        ("item | load", "Still job-stands-still"),
        ("all_reduce | load | load", "Still job-stands-still"),
        ("load | load", "Still job-stands-still"),
        ("all_reduce | all_reduce | -", "Still job-stands-still"),
        ("all_reduce | all_reduce", "Still no-rank-late"),
        ("all_reduce all_reduce", "Still job-stands-still"),
        (
            "all_reduce | barrier | all_reduce",
            "Still rank-stands-apart 1 n2",
        ),
        // The stages of a pipeline.
        ("a a a | b b b | c c", "Still job-stands-still"),
        ("a a a | b b b | c c d", "Still rank-stands-apart 8 n3"),
    ] {
        assert_eq!(outline(&report(nodes(words))), expected, "{words}");
    }
}

#[test]
fn a_job_stands_still_only_if_more_than_its_stacks_shows_it() {
    for (words, expected) in [
        ("a/b* | a/b* | load*", "Moving"),
        ("step* | step*", "Unclear"),
        ("all_reduce* | a/b*", "Unclear"),
        ("-* | -*", "Unclear"),
        ("- | -", "Still job-stands-still"),
        ("wait* | wait* | load", "Still rank-stands-apart 2 n3"),
    ] {
        assert_eq!(outline(&report(nodes(words))), expected, "{words}");
    }
}

#[test]
fn a_main_thread_that_only_waits_for_its_workers_is_not_at_rest() {
    let mut nodes = nodes("join | join");
    processes(&mut nodes).for_each(|process| process.cpu_ms = 9000);
    check(nodes, "Unclear");
}

#[test]
fn a_rank_that_may_be_slow_or_at_work_is_only_a_possible_suspect() {
    for (words, state, hint) in [
        ("all_reduce* | load*", "Unclear", "may only be slow"),
        ("barrier | save/write*", "Still", "such as a checkpoint"),
    ] {
        let report = check(nodes(words), &format!("{state} rank-stands-apart 1 n2"));
        assert_eq!(report.findings[0].confidence, Confidence::Possible);
        assert!(report.findings[0].summary.contains(hint));
    }
}

#[test]
fn counts_that_rise_outweigh_any_stacks() {
    let mut nodes = nodes("all_reduce | all_reduce | load");
    nodes[0].jobs[0].ras = ras([&[9, 9, 8], &[30, 30, 29]]);
    assert_eq!(check(nodes, "Moving").cause, Cause::None);
}

#[test]
fn ras_names_the_rank_that_stays_behind() {
    let mut nodes = nodes("-* | -* | -*");
    nodes[0].jobs[0].ras = ras([&[9, 8, 9], &[9, 8, 9]]);
    check(nodes, "Still rank-late 1 n2");
}

#[test]
fn a_node_that_is_cut_off_does_not_get_the_others_blamed() {
    let mut nodes = nodes("-* | -* | -*");
    nodes[0].jobs[0].ras = ras([&[9, 0, 0], &[9, 0, 0]]);
    check(nodes.clone(), "Still job-stands-still");
    nodes[2].jobs[0].ras = ras([&[0, 9, 9], &[0, 9, 9]]);
    let report = check(nodes, "Still ranks-fell-silent 0 n1");
    assert_next_step_has(&report, "--devices network --only n1`");
}

#[test]
fn of_two_nodes_that_each_miss_the_other_neither_is_named_for_that() {
    let mut nodes = nodes("-* | -*");
    nodes[0].jobs[0].ras = ras([&[9, 0], &[9, 0]]);
    check(nodes.clone(), "Still ranks-fell-silent 1 n2");
    nodes[1].jobs[0].ras = ras([&[0, 9], &[0, 9]]);
    let report = check(nodes.clone(), "Still no-rank-late");
    assert_next_step_has(&report, "burn-in --nodes 'n[1-2]' --devices network`");
    nodes[0].ports[0].up = false;
    check(nodes, "Still no-rank-late n1");
}

#[test]
fn a_rank_that_outlives_the_others_may_be_finishing() {
    for (word, confidence) in [
        ("save", Confidence::Possible),
        ("barrier", Confidence::Likely),
    ] {
        let mut nodes = nodes(&format!("{word} -"));
        nodes[0].jobs[0].processes[1].set_state(State::Ended);
        let report = check(nodes, "Still rank-ended-first 1 n1");
        assert_eq!(report.findings[0].confidence, confidence);
        assert_next_step_has(&report, "let the others finish");
    }
}

#[test]
fn a_node_that_has_long_been_offline_is_not_named_for_missing_ranks() {
    for (last_seen_unix_ms, expected) in [
        (4000, "Still job-stands-still"),
        (6000, "Still ranks-fell-silent 1 n2"),
    ] {
        let mut snapshots = nodes("all_reduce | all_reduce");
        let history = NodeHistory {
            inventory: snapshots[1].inventory.clone(),
            last_seen_unix_ms,
            ..NodeHistory::default()
        };
        snapshots[1] = NodeSnapshot::missing("n2", Kind::Offline);
        let evidence = LiveEvidence {
            snapshots,
            histories: vec![history],
            since_ms: 5000,
            ..LiveEvidence::default()
        };
        let outline = outline(&triage_live(Meanings::built_in(), evidence));
        assert!(outline.starts_with(expected), "{outline}");
    }
}

#[test]
fn a_look_over_ssh_is_repeated_over_ssh() {
    for (seen, command) in [
        (2, "triage --ssh 'n[1-2]' --live"),
        (1, "triage --ssh HOSTLIST --live"),
    ] {
        let evidence = LiveEvidence {
            snapshots: nodes("load | load")[..seen].into(),
            is_over_ssh: true,
            ..LiveEvidence::default()
        };
        assert_next_step_has(&triage_live(Meanings::built_in(), evidence), command);
    }
}

#[test]
fn flight_recorders_tell_a_late_rank_a_wrong_call_and_the_network_apart() {
    let waiting = (5, "all_reduce", "scheduled");
    let with_last = |last| {
        let mut nodes = nodes("-* | -* | -*");
        add_flight_recorders(&mut nodes, &[waiting, waiting, last]);
        nodes
    };
    let late = with_last((4, "all_reduce", "completed"));
    check(late, "Still rank-late 2 n3");
    let wrong = with_last((5, "broadcast", "scheduled"));
    let report = check(wrong, "Still collective-mismatch 2 n3");
    assert_eq!(report.cause, Cause::Code);
    let report = check(with_last(waiting), "Still no-rank-late");
    assert_next_step_has(&report, "burn-in --nodes 'n[1-3]' --devices network`");
}

#[test]
fn without_stacks_a_stopped_process_or_an_idle_card_stands_apart() {
    let mut stopped = nodes("-* | - | -*");
    stopped[1].jobs[0].processes[0].set_state(State::Stopped);
    check(stopped, "Still rank-stands-apart 1 n2");

    let mut idle = nodes("-* | -* | -*");
    idle[0].jobs[0].ras = ras([&[9, 9, 9], &[9, 9, 9]]);
    add_cards(&mut idle, &[0, 100, 100]);
    check(idle, "Still rank-stands-apart 0 n1");
}

#[test]
fn a_process_that_only_reads_a_lot_is_not_blocked() {
    let mut nodes = nodes("-* | -* | -*");
    nodes[1].jobs[0].processes[0].set_state(State::InKernel);
    check(nodes, "Unclear");
}

#[test]
fn a_port_that_is_down_counts_only_where_the_other_nodes_use_theirs() {
    let mut nodes = nodes("all_reduce | all_reduce | all_reduce");
    nodes[1].ports[0].up = false;
    let report = check(nodes.clone(), "Still no-rank-late n2");
    assert_next_step_has(&report, "--devices network --only n2`");
    nodes[0].ports[0].up = false;
    check(nodes, "Still no-rank-late");
}

#[test]
fn a_rank_that_is_not_seen_is_named_only_if_it_is_known_where_it_was() {
    let all = || nodes("all_reduce all_reduce | all_reduce all_reduce");
    let mut ended = all();
    ended[1].jobs[0].processes[1].set_state(State::Ended);
    check(ended, "Still rank-ended-first 3 n2");

    let mut nodes = all();
    nodes[1] = NodeSnapshot::missing("n2", Kind::Offline);
    check(nodes.clone(), "Still ranks-fell-silent 2 3 n2");
    nodes.push(NodeSnapshot::missing("n9", Kind::Offline));
    check(nodes.clone(), "Still job-stands-still");
    nodes.truncate(1);
    let report = check(nodes, "Still job-stands-still");
    assert_next_step_has(&report, "triage --nodes all --live --job=n1:29500`");
}

#[test]
fn an_offline_node_is_not_named_for_ranks_that_another_node_may_hide() {
    for reason in [Kind::AgentTooOld, Kind::JobsNotAllowed, Kind::AgentBusy] {
        let mut nodes = nodes("all_reduce | all_reduce");
        nodes[1] = NodeSnapshot::missing("n2", reason);
        nodes.push(NodeSnapshot::missing("n9", Kind::Offline));
        check(nodes, "Still job-stands-still");
    }
}

#[test]
fn two_jobs_without_ranks_each_keep_their_suspect() {
    let mut snapshots = nodes("all_reduce load all_reduce | all_reduce load all_reduce");
    processes(&mut snapshots).for_each(|process| process.rank = None);
    for node in &mut snapshots {
        node.jobs[0].world_size = 0;
    }
    let evidence = LiveEvidence {
        snapshots,
        has_stalled: true,
        ..LiveEvidence::default()
    };
    let report = triage_live(Meanings::built_in(), evidence);
    assert_eq!(
        outline(&report),
        "Still Still rank-stands-apart n1 rank-stands-apart n2"
    );
}

#[test]
fn jobs_that_share_nodes_or_look_alike_are_kept_apart() {
    let mut shared = nodes("all_reduce | load");
    for (node, mut other) in shared.iter_mut().zip(nodes("a/b* | a/b*")) {
        other.jobs[0].launch_id = "n1:29501".into();
        other.jobs[0].processes[0].pid += 50;
        node.jobs.append(&mut other.jobs);
    }
    check(shared, "Still Moving rank-stands-apart 1 n2");

    let mut alike = nodes("a* a* | a* a* | b* b*");
    processes(&mut alike).for_each(|process| process.rank = Some(process.rank() % 2));
    for world_size in [2, 4] {
        for node in &mut alike {
            node.jobs[0].world_size = world_size;
        }
        check(alike.clone(), "Unclear Unclear Unclear");
    }
}

#[test]
fn the_first_node_may_call_the_meeting_point_localhost() {
    let mut nodes = nodes("load | all_reduce | all_reduce");
    nodes[0].jobs[0].launch_id = "localhost:29500".into();
    check(nodes, "Still rank-stands-apart 0 n1");
}

#[test]
fn a_process_that_two_agents_see_is_on_the_node_whose_network_it_is_in() {
    let mut nodes = nodes("all_reduce | load");
    let both: Vec<_> = processes(&mut nodes).map(|own| own.clone()).collect();
    for (own, node) in nodes.iter_mut().enumerate() {
        node.inventory.as_mut().unwrap().boot_id = "one machine".into();
        node.jobs[0].processes.clone_from(&both);
        node.jobs[0].processes[own].shares_network = true;
    }
    check(nodes, "Still rank-stands-apart 1 n2");
}

#[test]
fn a_lost_card_comes_before_the_rank_that_it_holds_up() {
    let mut nodes = nodes("all_reduce | synchronize");
    add_cards(&mut nodes, &[100, 100]);
    nodes[1].inventory.as_mut().unwrap().gpus = vec![Gpu::default()];
    nodes[1].cards[0].failure = Some(Ending::new(ending::Kind::CardLost, "it is lost"));
    let report = check(nodes, "Still card-lost n2 rank-stands-apart 1 n2");
    assert_eq!(report.cause, Cause::Hardware);
}

#[test]
fn an_idle_process_with_no_rank_is_a_finding_only_if_it_is_known_to_have_stalled() {
    let mut snapshots = nodes("wait");
    snapshots[0].jobs[0].world_size = 0;
    snapshots[0].jobs[0].processes[0].rank = None;
    check(snapshots.clone(), "Still");
    let evidence = LiveEvidence {
        snapshots,
        has_stalled: true,
        ..LiveEvidence::default()
    };
    let report = triage_live(Meanings::built_in(), evidence);
    assert_eq!(outline(&report), "Still job-stands-still");
}

#[test]
fn a_look_that_saw_nothing_for_want_of_something_is_no_clean_result() {
    let refused = ["n1", "n2"].map(|node| NodeSnapshot::missing(node, Kind::JobsNotAllowed));
    let report = check(refused.into(), "jobs-not-seen");
    assert_next_step_has(&report, "--allow-jobs");
    assert_eq!(report.exclude, None);
    let gap = &report.live.unwrap().gaps[0];
    assert_eq!([&gap.code, &gap.nodes], ["jobs-not-allowed", "n[1-2]"]);

    let mut nodes = nodes("-* | -*");
    nodes[0].jobs[0].gaps = vec![Gap::new(Kind::NoPySpy, "")];
    let report = check(nodes, "Unclear jobs-not-seen");
    assert_next_step_has(&report, "pip install py-spy");
}
