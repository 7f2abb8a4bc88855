//! Snapshots of made-up jobs, in a few words.

use fleet_diagnosis::{LiveEvidence, Meanings, Report, triage_live};
use fleet_proto::stack::Frame;
use fleet_proto::{
    CardSnapshot, Collectives, Inventory, Job, JobSnapshot, NetworkPort, NodeSnapshot,
    ProcessSnapshot, Reading, Stack, Usage,
};
use serde_json::json;

/// A stack within `main`. `all_reduce` is known for a collective, and other names are not.
pub fn stack(function: &str, samples: u32) -> Stack {
    let frame = |function: &str| Frame {
        function: function.into(),
        file: "train.py".into(),
        line: 7,
    };
    Stack {
        frames: vec![frame(function), frame("main")],
        samples,
    }
}

/// `-` has no stack, and `a/b` is seen in both. A process is at rest unless its word ends in `*`.
fn process(rank: u32, word: &str) -> ProcessSnapshot {
    let functions = word.trim_end_matches('*').split('/');
    let functions = functions.filter(|&function| function != "-");
    ProcessSnapshot {
        pid: 100 + rank,
        own_pid: 100 + rank,
        rank: Some(rank),
        switches: Some(if word.ends_with('*') { 50 } else { 0 }),
        stacks: functions.map(|function| stack(function, 2)).collect(),
        ..ProcessSnapshot::default()
    }
}

/// One job under torchrun, with a word for each rank and `|` between the nodes n1, n2 and so on.
pub fn nodes(words: &str) -> Vec<NodeSnapshot> {
    let world_size = words.split([' ', '|']).filter(|word| !word.is_empty());
    let world_size = world_size.count() as u32;
    let mut ranks = 0..;
    let mut nodes = Vec::new();
    for (number, words) in (1..).zip(words.split('|')) {
        let words = words.split_whitespace().zip(&mut ranks);
        let processes: Vec<_> = words.map(|(word, rank)| process(rank, word)).collect();
        let job = JobSnapshot {
            user: "ann".into(),
            launch_id: "n1:29500".into(),
            world_size,
            local_size: processes.len() as u32,
            is_under_torchrun: true,
            job: Some(Job {
                command: ["python", "-u", "train.py"].map(String::from).into(),
                directory: "/runs".into(),
            }),
            processes,
            ..JobSnapshot::default()
        };
        nodes.push(node(number, job));
    }
    nodes
}

fn node(number: u32, job: JobSnapshot) -> NodeSnapshot {
    let name = format!("n{number}");
    NodeSnapshot {
        watched_ms: 10_000,
        inventory: Some(Inventory {
            node: name.clone(),
            boot_id: name.clone(),
            ..Inventory::default()
        }),
        ports: vec![NetworkPort {
            name: "eth1".into(),
            up: true,
            addresses: vec![format!("192.0.2.{number}/24")],
            ..NetworkPort::default()
        }],
        node: name,
        jobs: vec![job],
        ..NodeSnapshot::default()
    }
}

/// Every process, node by node.
pub fn processes(nodes: &mut [NodeSnapshot]) -> impl Iterator<Item = &mut ProcessSnapshot> {
    let jobs = nodes.iter_mut().flat_map(|node| &mut node.jobs);
    jobs.flat_map(|job| &mut job.processes)
}

/// Gives each rank a card that is so many percent busy.
pub fn add_cards(nodes: &mut [NodeSnapshot], percents: &[u32]) {
    let mut percents = percents.iter();
    for node in nodes {
        for (index, process) in (0..).zip(&mut node.jobs[0].processes) {
            process.gpus = vec![index];
            let usage = Some(Usage {
                utilization_percent: percents.next().copied(),
                ..Usage::default()
            });
            let reading = Some(Reading {
                usage,
                ..Reading::default()
            });
            node.cards.push(CardSnapshot {
                index,
                reading,
                ..CardSnapshot::default()
            });
        }
    }
}

/// Gives each rank a flight recorder whose last collective has this number, name and state.
pub fn add_flight_recorders(nodes: &mut [NodeSnapshot], last: &[(u64, &str, &str)]) {
    let members = Vec::from_iter(0..last.len());
    for (process, (number, name, state)) in processes(nodes).zip(last) {
        let dump = json!({
            "pg_config": { "0": { "ranks": members } },
            "entries": [{
                "process_group": ["0", "default_pg"], "collective_seq_id": number,
                "profiling_name": format!("nccl:{name}"), "state": state,
            }],
        });
        let answer = dump.to_string().into_bytes();
        let once = fleet_logs::live::read_flight_recorder(process.rank(), &answer).unwrap();
        process.flight_recorder = Some(Collectives {
            progress: once.progress.repeat(2),
            ..once
        });
    }
}

/// Two answers of RAS for a job with one rank on each node. A count of 0 is a missing rank.
pub fn ras(answers: [&[u64]; 2]) -> Option<Collectives> {
    let answer = |counts: &[u64]| {
        let rank = |(rank, count): (usize, &u64)| {
            json!({
                "rank": rank, "host": format!("192.0.2.{}", rank + 1), "pid": 100 + rank,
                "collective_counts": { "AllReduce": count },
            })
        };
        let ranks = counts.iter().enumerate().map(rank);
        let (missing, present): (Vec<_>, Vec<_>) =
            ranks.partition(|rank| rank["collective_counts"]["AllReduce"] == 0);
        let all = json!({ "size": counts.len(), "ranks": present, "missing_ranks": missing });
        json!({ "communicators": [all] }).to_string()
    };
    Some(fleet_logs::live::read_ras(answers.map(answer).concat().as_bytes()).unwrap())
}

pub fn report(snapshots: Vec<NodeSnapshot>) -> Report {
    let evidence = LiveEvidence {
        snapshots,
        ..LiveEvidence::default()
    };
    triage_live(Meanings::built_in(), evidence)
}

/// Each job's state, and then each finding's code, ranks and nodes.
pub fn outline(report: &Report) -> String {
    let jobs = &report.live.as_ref().unwrap().jobs;
    let mut words: Vec<_> = jobs.iter().map(|job| format!("{:?}", job.state)).collect();
    for finding in &report.findings {
        words.push(finding.code.clone());
        words.extend(finding.ranks.iter().map(u32::to_string));
        words.extend(finding.places().map(String::from));
    }
    words.join(" ")
}

/// Asserts the outline of the report on these nodes, and gives the report.
#[track_caller]
pub fn check(snapshots: Vec<NodeSnapshot>, expected: &str) -> Report {
    let report = report(snapshots);
    assert_eq!(outline(&report), expected);
    report
}
