use std::path::Path;

use fleet_proto::Holders;

use super::*;
use crate::live::launch::Variables;

const MEETING: &str = "MASTER_ADDR=n1 MASTER_PORT=1";
const TASK: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";

/// Each process is its id, its parent's, its program and its variables.
fn table(processes: &[(u32, u32, &str, &str)]) -> ProcessTable {
    let entry = |&(pid, parent, program, variables): &(u32, u32, &str, &str)| {
        let entry = Entry {
            pid,
            parent,
            user_name: "root".into(),
            access: Access::Whole,
            program: Program::named(Path::new(program)),
            variables: Variables::parse(variables),
            ..Entry::default()
        };
        (pid, entry)
    };
    ProcessTable(processes.iter().map(entry).collect())
}

fn held_by(pids: &[u32]) -> Vec<CardSnapshot> {
    let card = |(index, &pid)| CardSnapshot {
        index,
        holders: Some(Holders {
            processes: [(pid, String::new())].into(),
        }),
        ..CardSnapshot::default()
    };
    (0..).zip(pids).map(card).collect()
}

/// Each job as its name and its processes, as in `7/n1:1 2=12` for rank 2 in process 12.
fn summary(found: &Found) -> Vec<String> {
    let line = |job: &FoundJob| {
        let mut line = job.snapshot.name();
        for process in &job.snapshot.processes {
            line += &match process.rank {
                Some(rank) => format!(" {rank}={}", process.pid),
                None => format!(" {}", process.pid),
            };
        }
        line
    };
    found.jobs.iter().map(line).collect()
}

fn jobs(processes: &[(u32, u32, &str, &str)], holders: &[u32]) -> Vec<String> {
    let cards = held_by(holders);
    summary(&find(&table(processes), &cards, &Look::default(), false))
}

#[test]
fn torchrun_its_shell_and_the_data_loaders_are_no_ranks() {
    let rank = |rank| format!("{TASK} {MEETING} RANK={rank} WORLD_SIZE=4 TORCHELASTIC_RUN_ID=x");
    let processes = [
        (9, 1, "bash", TASK),
        (8, 9, "gzip", TASK),
        (10, 9, "python3", TASK),
        (12, 10, "python3", &rank(2)),
        (13, 10, "python3", &rank(3)),
        (5, 12, "python3", &rank(2)),
    ];
    assert_eq!(jobs(&processes, &[]), ["7/n1:1 2=12 3=13"]);
}

#[test]
fn torchrun_is_no_rank_even_if_its_one_rank_has_its_numbers() {
    let pod = format!("{MEETING} RANK=1 WORLD_SIZE=2");
    let rank = format!("{pod} TORCHELASTIC_RUN_ID=x");
    let processes = [(10, 1, "python", &*pod), (11, 10, "python", &rank)];
    assert_eq!(jobs(&processes, &[]), ["n1:1 1=11"]);
}

#[test]
fn a_task_that_hands_its_rank_on_to_a_helper_is_still_the_rank() {
    let task = format!("{TASK} {MEETING}");
    let helper = format!("{task} RANK=1 WORLD_SIZE=2");
    let processes = [
        (9, 1, "fleetctl", &*task),
        (10, 9, "sh", &task),
        (11, 10, "python", &task),
        (12, 11, "python", &helper),
    ];
    assert_eq!(jobs(&processes, &[]), ["7/n1:1 1=11"]);
}

#[test]
fn the_holder_of_a_card_stands_for_its_rank() {
    let processes = [(10, 1, "python", TASK), (11, 10, "solver", TASK)];
    assert_eq!(jobs(&processes, &[11]), ["7/step-0 1=11"]);
}

#[test]
fn workers_that_a_task_has_spawned_are_one_job_and_a_ranks_helpers_are_no_such_workers() {
    let processes = [
        (10, 1, "python", TASK),
        (11, 10, "python", TASK),
        (12, 10, "python", TASK),
    ];
    assert_eq!(jobs(&processes, &[11, 12]), ["7/pid-10 11 12"]);
    let with_helpers = ["7/pid-10 11 12", "7/step-0 1=10"];
    assert_eq!(jobs(&processes, &[10, 11, 12]), with_helpers);
}

#[test]
fn one_of_a_nodes_tasks_keeps_its_rank_though_it_has_a_sidecar_on_a_card() {
    let other = format!("{TASK} SLURM_PROCID=0");
    let processes = [
        (10, 1, "sh", TASK),
        (11, 10, "python", TASK),
        (12, 10, "monitor", TASK),
        (20, 1, "python", &other),
    ];
    let found = jobs(&processes, &[11, 12, 20]);
    assert_eq!(found, ["7/pid-12 12", "7/step-0 0=20 1=11"]);
}

#[test]
fn holders_with_no_rank_belong_to_the_python_that_started_them() {
    let processes = [
        (9, 1, "bash", ""),
        (10, 9, "python", ""),
        (11, 10, "python", ""),
        (12, 10, "python", ""),
        (20, 9, "python", ""),
    ];
    let expected = ["pid-10 11 12", "pid-20 20"];
    assert_eq!(jobs(&processes, &[11, 12, 20]), expected);
}

#[test]
fn jobs_are_kept_apart_and_one_can_be_asked_for() {
    let rank = |port| format!("RANK=0 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT={port}");
    let processes = [(10, 1, "python", &*rank(1)), (11, 1, "python", &rank(2))];
    assert_eq!(jobs(&processes, &[]), ["n1:1 0=10", "n1:2 0=11"]);
    let look = Look {
        job: "n1:2".into(),
        ..Look::default()
    };
    let found = find(&table(&processes), &[], &look, false);
    assert_eq!(summary(&found), ["n1:2 0=11"]);
}

#[test]
fn a_job_with_no_rank_and_no_card_counts_only_when_it_is_pointed_at() {
    let processes = [
        (9, 1, "sh", ""),
        (10, 9, "python", ""),
        (11, 10, "python", ""),
    ];
    assert!(jobs(&processes, &[]).is_empty());
    let found = find(&table(&processes), &[], &Look::default(), true);
    assert_eq!(summary(&found), ["pid-10 10"]);
}

#[test]
fn what_cannot_be_seen_is_a_gap() {
    let mut table = table(&[(10, 1, "python", ""), (11, 1, "python", "")]);
    table.0.get_mut(&10).unwrap().access = Access::Denied;
    table.0.get_mut(&11).unwrap().access = Access::Stuck;
    let found = find(&table, &held_by(&[10, 99]), &Look::default(), false);
    let kinds: Vec<_> = found.gaps.iter().map(Gap::kind).collect();
    let expected = [
        Kind::OtherAccounts,
        Kind::ProcessUnreadable,
        Kind::HiddenProcesses,
    ];
    assert_eq!(kinds, expected);
}

#[test]
fn a_flood_of_ranks_does_not_push_out_a_job_on_the_cards() {
    let flood: Vec<_> = (0..1000)
        .map(|port| format!("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT={port}"))
        .collect();
    let mut processes: Vec<_> = (100..)
        .zip(&flood)
        .map(|(pid, variables)| (pid, 1, "sleep", variables.as_str()))
        .collect();
    processes.push((5000, 1, "python", TASK));
    let found = find(
        &table(&processes),
        &held_by(&[5000]),
        &Look::default(),
        false,
    );
    assert_eq!(found.jobs.len(), MOST_JOBS);
    assert_eq!(summary(&found)[0], "7/step-0 1=5000");
    assert_eq!(found.gaps[0].kind(), Kind::TooMuch);
}

#[test]
fn a_node_whose_processes_could_not_be_listed_does_not_pass_for_an_idle_one() {
    let found = find(&table(&[]), &[], &Look::default(), false);
    assert_eq!(found.gaps[0].kind(), Kind::ProcessUnreadable);
}

#[test]
fn in_any_tree_each_rank_is_found_once_and_every_holder_is_watched() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let variables: Vec<_> = (0..20)
            .map(|_| format!("RANK={} WORLD_SIZE={}", random.u32(..4), random.u32(..6)))
            .collect();
        let programs = ["python", "sh", "solver"];
        // A parent may be any process, so some trees have loops.
        let processes: Vec<_> = (0..)
            .zip(&variables)
            .map(|(pid, own)| (pid, random.u32(..40), programs[random.usize(..3)], &**own))
            .collect();
        let holders = [random.u32(..10), random.u32(10..20)];
        let cards = held_by(&holders);
        let found = find(&table(&processes), &cards, &Look::default(), false);

        let mut pids = BTreeSet::new();
        for job in &found.jobs {
            let mut ranks = BTreeSet::new();
            for process in &job.snapshot.processes {
                assert!(pids.insert(process.pid), "seed {seed}");
                let is_new = process.rank.is_none_or(|rank| ranks.insert(rank));
                assert!(is_new, "seed {seed}");
            }
        }
        assert!(holders.iter().all(|pid| pids.contains(pid)), "seed {seed}");
    }
}
