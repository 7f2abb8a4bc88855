//! Properties that hold for jobs of any shape.

use fleet_diagnosis::Cause;
use fleet_proto::{NodeSnapshot, hostlist};
use prost::Message;

use crate::fixture::*;

/// The words of a job in which `word` says where each rank is.
fn job(node_count: usize, ranks_a_node: usize, mut word: impl FnMut(usize) -> String) -> String {
    let ranks: Vec<_> = (0..node_count * ranks_a_node).map(&mut word).collect();
    let of_nodes: Vec<_> = ranks
        .chunks(ranks_a_node)
        .map(|own| own.join(" "))
        .collect();
    of_nodes.join("|")
}

#[test]
fn one_stuck_rank_is_named_whatever_the_shape_of_the_job_and_the_order_of_the_answers() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let node_count = random.usize(8..40);
        let ranks_a_node = random.usize(1..=8);
        let stuck = random.usize(..node_count * ranks_a_node);
        let stages = random.usize(1..=2);
        let waits_in = [["all_reduce", "barrier"], ["item", "recv"]][random.usize(..2)];
        let word = |rank: usize| match rank == stuck {
            true => "load".to_owned(),
            false => waits_in[rank % stages].to_owned(),
        };
        let mut nodes = nodes(&job(node_count, ranks_a_node, word));
        random.shuffle(&mut nodes);
        let node = stuck / ranks_a_node + 1;
        let expected = format!("Still rank-stands-apart {stuck} n{node}");
        assert_eq!(outline(&report(nodes)), expected, "seed {seed}");
    }
}

#[test]
fn the_groups_hold_each_rank_once_and_stacks_alone_never_blame_hardware_or_most_ranks() {
    let words = ["all_reduce", "a", "a*", "b", "a/b*", "-", "-*"];
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let node_count = random.usize(1..6);
        let ranks_a_node = random.usize(1..4);
        let all = node_count * ranks_a_node;
        let word = |_| words[random.usize(..words.len())].to_owned();
        let report = report(nodes(&job(node_count, ranks_a_node, word)));

        for finding in &report.findings {
            assert_eq!(finding.cause, Cause::Undetermined, "seed {seed}");
            assert!(2 * finding.ranks.len() <= all, "seed {seed}");
            assert!(finding.next_step.contains("`fleetctl "), "seed {seed}");
        }
        let groups = &report.live.as_ref().unwrap().jobs[0].groups;
        let ranks = groups.iter().flat_map(|group| &group.ranks);
        let mut ranks: Vec<_> = ranks.map(|&rank| rank as usize).collect();
        ranks.sort_unstable();
        assert!(
            groups.is_empty() || ranks.into_iter().eq(0..all),
            "seed {seed}"
        );
    }
}

#[test]
fn a_sound_job_that_is_sampled_at_random_is_never_said_to_stand_still() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let share_in_one_call = random.f64();
        let mut nodes = nodes(&job(random.usize(2..9), 2, |_| "-*".into()));
        for process in processes(&mut nodes) {
            let in_step = (0..5).filter(|_| random.f64() < share_in_one_call).count() as u32;
            process.stacks = vec![stack("step", in_step), stack("all_reduce", 5 - in_step)];
            process.stacks.retain(|stack| stack.samples > 0);
        }
        let outline = outline(&report(nodes));
        assert!(!outline.starts_with("Still"), "seed {seed}: {outline}");
    }
}

#[test]
fn a_damaged_snapshot_is_judged_and_the_other_nodes_still_count() {
    let mut whole = nodes("all_reduce load | all_reduce a/b*");
    add_cards(&mut whole, &[100, 0, 100, 100]);
    add_flight_recorders(&mut whole, &[(5, "all_reduce", "scheduled"); 4]);
    whole[0].jobs[0].ras = ras([&[9, 8, 9, 0], &[9, 8, 9, 0]]);
    let bytes = whole[0].encode_to_vec();
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut damaged = bytes.clone();
        damaged[random.usize(..bytes.len())] = random.u8(..);
        if let Ok(first) = NodeSnapshot::decode(&*damaged) {
            let live = report(vec![first, whole[1].clone()]).live.unwrap();
            assert!(live.nodes.iter().any(|node| node.name == "n2"), "{seed}");
        }
    }
}

#[test]
fn a_job_of_16384_ranks_gives_two_groups() {
    let word = |rank| if rank == 9001 { "load" } else { "all_reduce" }.to_owned();
    let nodes = nodes(&job(2048, 8, word));
    let report = check(nodes, "Still rank-stands-apart 9001 n1126");
    let job = &report.live.unwrap().jobs[0];
    assert_eq!(job.groups.len(), 2);
    assert_eq!(
        job.nodes,
        hostlist::fold((1..=2048).map(|n| format!("n{n}")))
    );
}
