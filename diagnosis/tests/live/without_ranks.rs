//! Jobs whose size only RAS gives: those of `mp.spawn`, and all that the packaged agent sees.

use super::*;

/// A job with one process and one card on each node, whose RAS gives that node's counts.
fn nodes_with_counts(counts: &[&[u64]]) -> Vec<NodeSnapshot> {
    let mut nodes = nodes(&vec!["-*"; counts.len()].join("|"));
    add_cards(&mut nodes, &vec![100; counts.len()]);
    for (node, &counts) in nodes.iter_mut().zip(counts) {
        let job = &mut node.jobs[0];
        job.world_size = 0;
        job.local_size = 0;
        job.is_under_torchrun = false;
        job.processes[0].rank = None;
        job.launch_id = format!("pid-{}", job.processes[0].pid);
        job.ras = ras([counts, counts]);
    }
    nodes
}

#[test]
fn the_experiment_suspects_the_node_that_ras_names_and_keeps_the_width() {
    let counts: &[u64] = &[9, 8, 9];
    let nodes = nodes_with_counts(&[counts; 3]);
    let report = check(nodes.clone(), "Still rank-late 1 n2");
    assert_next_step_has(
        &report,
        "--suspect n2 --hang --timeout=10m --trial-nodes=3 ",
    );

    // Only n1 has asked RAS.
    let mut spared = nodes;
    spared[1].jobs[0].ras = None;
    spared[2].jobs[0].ras = None;
    let report = check(spared, "Still Unclear Unclear rank-late 1 n2");
    assert_next_step_has(
        &report,
        "--suspect n2 --hang --timeout=10m --trial-nodes=3 ",
    );
}

#[test]
fn an_older_ras_that_joins_no_parts_names_its_rank_once() {
    let counts: &[u64] = &[9, 8, 9];
    let mut nodes = nodes_with_counts(&[counts; 3]);
    for node in &mut nodes {
        node.jobs[0].ras.as_mut().unwrap().job_id.clear();
    }
    check(nodes, "Still Still Still rank-late 1 n2");
}

#[test]
fn a_node_that_is_cut_off_does_not_get_the_others_blamed() {
    let nodes = nodes_with_counts(&[&[9, 0, 0], &[0, 9, 9], &[0, 9, 9]]);
    check(nodes[..1].into(), "Still job-stands-still");
    check(nodes, "Still ranks-fell-silent 0 n1");
}

#[test]
fn a_hang_in_which_no_rank_is_late_is_a_finding() {
    let counts: &[u64] = &[9, 9, 9];
    let mut nodes = nodes_with_counts(&[counts; 3]);
    let report = check(nodes.clone(), "Still job-stands-still");
    assert_next_step_has(&report, "triage --nodes 'n[1-3]' --live --watch 2m`");
    nodes[2].ports[0].up = false;
    check(nodes[1..].into(), "Still job-stands-still");
    check(nodes, "Still no-rank-late n3");
}

#[test]
fn one_users_jobs_of_one_size_are_kept_apart() {
    let counts: &[u64] = &[9, 8];
    let mut nodes = nodes_with_counts(&[counts; 2]);
    let mut moving = ras([&[1, 1], &[2, 2]]).unwrap();
    moving.job_id = "pid 7 on 192.0.2.9".into();
    nodes[0].jobs[0].ras = Some(moving);
    check(nodes, "Still Moving rank-late 1 n2");
}

#[test]
fn the_network_is_not_blamed_while_some_ranks_are_unseen() {
    let counts: &[u64] = &[9, 9, 9];
    let mut nodes = nodes_with_counts(&[counts; 3]);
    for process in processes(&mut nodes) {
        process.stacks = vec![stack("all_reduce", 2)];
    }
    check(nodes[..2].into(), "Still job-stands-still");
    check(nodes, "Still no-rank-late");
}

#[test]
fn the_tasks_that_share_a_node_are_one_part() {
    let counts: &[u64] = &[9, 9, 9, 9];
    let mut nodes = nodes_with_counts(&[counts; 4]);
    for (node, moved) in nodes.split_off(2).into_iter().enumerate() {
        let mut task = moved.jobs[0].clone();
        task.processes[0].gpus = vec![1];
        nodes[node].jobs.push(task);
    }
    let report = check(nodes, "Still job-stands-still");
    assert_next_step_has(&report, "--gpus=2 --timeout=10m --trial-nodes=2 ");
}
