//! Whom triage names in a job of many ranks, from the text of its logs and the bytes of its dumps.
#![allow(clippy::unwrap_used)]

use std::sync::LazyLock;

use fleet_diagnosis::{Cause, Meanings, Report};
use fleet_logs::Signatures;
use serde_json::{Value, json};

static SIGNATURES: LazyLock<Signatures> = LazyLock::new(|| Signatures::new(Vec::new()).unwrap());

/// The job has 16 ranks, four on each of the nodes tr0 to tr3.
const WORLD: u32 = 16;

fn triage(files: &[(String, String)]) -> Report {
    let read =
        |(name, text): &(String, String)| fleet_logs::read(name, text.as_bytes(), &SIGNATURES);
    fleet_diagnosis::triage(
        Meanings::built_in(),
        files.iter().map(read).collect(),
        &[],
        0,
    )
}

fn file(name: &str, text: impl Into<String>) -> (String, String) {
    (name.into(), text.into())
}

/// `wanted` is the first finding's code, ranks and culprits.
#[track_caller]
fn check(files: &[(String, String)], wanted: &str) -> Report {
    let report = triage(files);
    let found = report.findings.first().map_or(String::new(), |first| {
        let culprits = [&first.devices[..], &first.nodes].concat().join(" ");
        format!("{} {:?} {culprits}", first.code, first.ranks)
    });
    assert_eq!(found.trim(), wanted, "{report:#?}");
    report
}

#[track_caller]
fn check_log(text: String, wanted: &str) -> Report {
    check(&[file("job.log", start_up() + &text)], wanted)
}

fn nccl(rank: u32, message: &str) -> String {
    format!(
        "tr{}:{}:9 [{}] {message}\n",
        rank / 4,
        700 + rank % 4,
        rank % 4
    )
}

fn start_up() -> String {
    for_ranks(0..WORLD, |rank| {
        let card = rank % 4;
        let address = format!("NCCL INFO Bootstrap: Using eth0:192.0.2.{}<0>", rank / 4);
        let joined = |rank, size| {
            format!(
                "NCCL INFO ncclCommInitRankConfig comm 0x1 rank {rank} nranks {size} cudaDev {card} \
                 nvmlDev {} busId {card}a000 commId 0x2 - Init COMPLETE",
                card + 4
            )
        };
        nccl(rank, &address) + &nccl(rank, &joined(card, 4)) + &nccl(rank, &joined(rank, WORLD))
    })
}

fn for_ranks(ranks: impl IntoIterator<Item = u32>, lines: impl Fn(u32) -> String) -> String {
    ranks.into_iter().map(lines).collect()
}

fn all_but(odd: &[u32]) -> Vec<u32> {
    (0..WORLD).filter(|rank| !odd.contains(rank)).collect()
}

fn timeout_in(rank: u32, operation: &str, elements: u32) -> String {
    format!(
        "[rank{rank}]:[E501 08:00:00.1 ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught \
         collective operation timeout: WorkNCCL(SeqNum=50, OpType={operation}, NumelIn={elements}, \
         NumelOut={elements}, Timeout(ms)=9000) ran for 9001 milliseconds before timing out.\n"
    )
}

fn timeout(rank: u32) -> String {
    timeout_in(rank, "ALLREDUCE", 64)
}

fn idle(rank: u32) -> String {
    format!(
        "[rank{rank}]:[E501 08:00:01.1 ProcessGroupNCCL.cpp:2] [PG ID 0 PG GUID 0(default_pg) Rank \
         {rank}] Received a dump signal. Last enqueued NCCL work: 49, last completed NCCL work: 49.\n"
    )
}

fn raised(prefix: &str, exception: &str) -> String {
    format!(
        "{prefix}Traceback (most recent call last):\n{prefix}  File \"t.py\", line 3, in <module>\n\
         {prefix}    step()\n{prefix}{exception}\n"
    )
}

fn summary(host: &str, rank: u32, status: i32) -> String {
    format!(
        "Root Cause (first observed failure):\n[0]:\n  time      : 2026-05-01_08:00:00\n  \
         host      : {host}\n  rank      : {rank} (local_rank: {})\n  exitcode  : {status} (pid: 5)\n\
         ==========\n",
        rank % 4
    )
}

const ECC: &str = "RuntimeError: CUDA error: uncorrectable ECC error encountered";

#[test]
fn a_ranks_own_error_names_its_card_as_nvidia_smi_counts() {
    let text = for_ranks(all_but(&[6]), timeout) + &raised("[rank6]: ", ECC);
    let report = check_log(text, "ecc-uncorrected [6] tr1/gpu6");
    assert_eq!(report.exclude.as_deref(), Some("tr1"));
    assert!(report.findings[0].next_step.contains("--nodes tr1 "));

    let illegal = "RuntimeError: CUDA error: an illegal memory access was encountered";
    let report = check_log(raised("[rank6]: ", illegal), "gpu-fault [6] tr1/gpu6");
    assert!(
        report.findings[0]
            .next_step
            .contains("reproduce --suspect tr1/gpu6")
    );
    assert_eq!(report.exclude.as_deref(), Some("tr1"));
}

#[test]
fn two_faults_of_hardware_in_one_job_are_both_findings() {
    let link = "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution";
    let text = raised("[rank6]: ", ECC) + &raised("[rank13]: ", link);
    let report = check_log(text, "ecc-uncorrected [6] tr1/gpu6");
    assert_eq!(report.exclude.as_deref(), Some("tr[1,3]"));
}

#[test]
fn launchers_prefixes_and_file_names_each_place_a_rank() {
    let by_summary = raised("", ECC) + &summary("tr2", 9, 1);
    check(&[file("job.log", by_summary)], "ecc-uncorrected [9] tr2");
    let by_neighbour = raised("[rank9]: ", ECC) + &summary("tr2", 11, -6);
    check(&[file("job.log", by_neighbour)], "ecc-uncorrected [9] tr2");
    let by_pod = raised("[pod/train-2/main] [rank9]: ", ECC);
    check(&[file("job.log", by_pod)], "ecc-uncorrected [9] train-2");
    let by_srun = raised(" 9: ", ECC) + "srun: error: tr2: tasks 8-11: Exited with exit code 1\n";
    check(&[file("job.log", by_srun)], "ecc-uncorrected [9] tr2");
    let task_of_ranks = raised("2: [rank9]: ", ECC) + "srun: error: tr2: task 2: Exited\n";
    check(&[file("job.log", task_of_ranks)], "ecc-uncorrected [9] tr2");
    let by_name = [
        file("node01_rank0.log", timeout(0)),
        file("node02_rank9.log", raised("", ECC)),
    ];
    check(&by_name, "ecc-uncorrected [9] node02");
}

#[test]
fn a_rank_is_not_placed_by_a_guess() {
    // One file for the whole job is often named for the node that ran the batch script.
    let named_for_first_node = file("job-node01.out", raised("[rank9]: ", ECC));
    check(&[named_for_first_node], "ecc-uncorrected [9]");
    let other_nodes_summary = raised("[rank9]: ", ECC) + &summary("tr0", 1, -6);
    check(
        &[file("job.log", other_nodes_summary)],
        "ecc-uncorrected [9]",
    );
}

#[test]
fn the_rank_that_never_entered_is_named_with_its_node() {
    let report = check_log(
        for_ranks(all_but(&[6]), timeout) + &idle(6),
        "rank-late [6] tr1",
    );
    assert_eq!(report.cause, Cause::Undetermined);
    assert_eq!(report.exclude.as_deref(), Some("tr1"));
    assert!(!report.findings[0].next_step.contains("--nodes all"));
    // The ranks that the launcher killed before they could time out are no suspects beside it.
    check_log(for_ranks(0..3, timeout) + &idle(6), "rank-late [6] tr1");
}

#[test]
fn a_suspect_on_a_known_node_leads_to_the_experiment_with_the_jobs_width() {
    let step = |text: String| {
        triage(&[file("job.log", text)])
            .findings
            .remove(0)
            .next_step
    };
    let waits = for_ranks(all_but(&[6]), timeout);
    let killed = summary("tr3", 14, -9);
    let hang = "--suspect tr1 --hang --gpus=4 --timeout=10m --trial-nodes=4";
    for (text, options) in [
        (start_up() + &waits + &idle(6), hang),
        (start_up() + &waits, hang),
        (
            start_up() + &waits + &killed,
            "--suspect tr3 --gpus=4 --trial-nodes=4",
        ),
    ] {
        let step = step(text);
        let command = format!("`fleetctl reproduce {options} -- COMMAND`");
        assert!(step.contains(&command), "{step}");
    }

    let of_unknown_width = step(waits.clone() + &killed);
    assert!(of_unknown_width.contains("`fleetctl reproduce --suspect tr3 -- COMMAND`"));
    assert!(of_unknown_width.contains("Add --trial-nodes"));
    let of_unknown_node = step(waits + &idle(6));
    assert!(!of_unknown_node.contains("reproduce"));
}

#[test]
fn silence_singles_out_a_few_ranks_or_a_node_and_never_most_of_the_job() {
    check_log(
        for_ranks(all_but(&[6]), timeout),
        "ranks-fell-silent [6] tr1",
    );
    let node = for_ranks(all_but(&[8, 9, 10, 11]), timeout);
    check_log(node, "ranks-fell-silent [8, 9, 10, 11] tr2");
    let report = check_log(for_ranks([0, 5], timeout), "collective-timeout []");
    assert_eq!(report.exclude, None);
}

#[test]
fn where_nobody_is_late_nobody_is_named() {
    let report = check_log(for_ranks(0..WORLD, timeout), "no-rank-late []");
    assert_eq!(report.exclude, None);
    assert!(report.findings[0].next_step.contains("--nodes 'tr[0-3]'"));
}

#[test]
fn another_operation_or_another_size_is_code() {
    let others = for_ranks(all_but(&[6]), timeout);
    for odd in [
        timeout_in(6, "BROADCAST", 64),
        timeout_in(6, "ALLREDUCE", 32),
    ] {
        let report = check_log(others.clone() + &odd, "collective-mismatch [6] tr1");
        assert_eq!((report.cause, report.exclude), (Cause::Code, None));
    }
    let uneven = for_ranks(0..WORLD, |rank| timeout_in(rank, "ALLTOALL_BASE", rank));
    check_log(uneven, "no-rank-late []");
}

#[test]
fn the_node_at_one_end_of_every_failed_connection_is_named() {
    let failed = |rank, peer| {
        let message = format!(
            "net_ib.cc:1 NCCL WARN NET/IB: Got completion from peer 192.0.2.{peer}<5000> with \
             status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129"
        );
        nccl(rank, &message)
    };
    let timeouts = for_ranks(0..WORLD, timeout);
    let around_one = failed(0, 2) + &failed(9, 3) + &timeouts;
    check_log(around_one, "connections-follow-node [] tr2");
    check_log(failed(0, 2) + &failed(5, 3) + &timeouts, "no-rank-late []");
}

#[test]
fn a_rank_that_gave_up_is_not_blamed_for_the_connections_that_it_closed() {
    let closed = "RuntimeError: [pair.cc:1] Connection closed by peer [198.51.100.1]:5000";
    let text = timeout(0) + &raised("[rank1]: ", closed) + &raised("[rank2]: ", closed);
    check(&[file("job.log", text)], "collective-timeout []");
}

#[test]
fn a_killed_rank_outranks_the_timeouts_that_came_before_it_in_the_file() {
    let text = for_ranks(0..4, timeout) + &summary("tr0", 1, -6) + &summary("tr3", 14, -9);
    check_log(text, "rank-ended-first [14] tr3");
}

#[test]
fn a_nodes_own_log_explains_its_silent_ranks() {
    let job = file("job.log", start_up() + &for_ranks(all_but(&[6]), timeout));
    let xid =
        "May  1 07:59:50 tr1 kernel: NVRM: Xid (PCI:0000:2a:00): 79, GPU has fallen off the bus.\n";
    let report = check(&[job, file("syslog", xid)], "card-lost [6] tr1/gpu6");
    assert_eq!(report.findings.len(), 1);
}

/// A rank's dump. Each call is its group's name and ranks, its number, and whether it finished.
fn dump(rank: u32, calls: &[(&str, &[u32], u64, bool)]) -> (String, String) {
    let mut groups = serde_json::Map::new();
    let mut entries = Vec::new();
    for &(name, ranks, number, is_finished) in calls {
        groups.insert(name.into(), json!({"ranks": format!("{ranks:?}")}));
        entries.push(json!({
            "process_group": [name, ""],
            "collective_seq_id": number,
            "profiling_name": "nccl:all_reduce",
            "state": if is_finished { "completed" } else { "scheduled" },
        }));
    }
    let dump = json!({"pg_config": groups, "entries": entries});
    file(&format!("trace_{rank}.json"), dump.to_string())
}

#[test]
fn waits_are_followed_through_groups_to_their_root() {
    let all: &[u32] = &[0, 1, 2, 3];
    let pair: &[u32] = &[2, 3];
    let in_world = |rank| dump(rank, &[("0", all, 8, false)]);
    let in_pair =
        |rank, number, done| dump(rank, &[("0", all, 7, true), ("5", pair, number, done)]);
    let chain = [
        in_world(0),
        in_world(1),
        in_pair(2, 4, false),
        in_pair(3, 3, true),
    ];
    check(&chain, "rank-late [3]");
    let stalled_pair = [
        in_world(0),
        in_world(1),
        in_pair(2, 4, false),
        in_pair(3, 4, false),
    ];
    check(&stalled_pair, "no-rank-late [2, 3]");
    let waits_in_world = dump(3, &[("5", pair, 3, true), ("0", all, 8, false)]);
    let circle = [
        in_world(0),
        in_world(1),
        in_pair(2, 4, false),
        waits_in_world,
    ];
    assert_eq!(triage(&circle).cause, Cause::Code);
    check(
        &[in_world(0), in_world(1), in_world(3)],
        "ranks-fell-silent [2]",
    );
    let sound = [0, 1, 2, 3].map(|rank| dump(rank, &[("0", all, 8, true)]));
    assert!(check(&sound, "").notes[0].contains("no rank waits"));
}

fn ras_answer(count_of: impl Fn(u32) -> Option<u64>) -> String {
    let process = |rank: u32| {
        json!({
            "rank": rank, "host": format!("192.0.2.{}", rank / 4), "pid": 700 + rank % 4,
            "nvml_dev": 4 + rank % 4, "collective_counts": {"AllReduce": count_of(rank).unwrap_or(0)},
        })
    };
    let processes = |answers: bool| -> Vec<Value> {
        let ranks = (0..WORLD).filter(|&rank| count_of(rank).is_some() == answers);
        ranks.map(process).collect()
    };
    let world = json!({"size": WORLD, "ranks": processes(true), "missing_ranks": processes(false)});
    json!({"communicators": [world]}).to_string()
}

#[test]
fn ras_names_a_missing_rank_and_one_that_has_not_moved_between_two_answers() {
    let with_job = |answers: String| [file("job.log", start_up()), file("ras.json", answers)];
    let missing = ras_answer(|rank| (rank != 6).then_some(50));
    check(&with_job(missing.clone()), "ranks-fell-silent [6] tr1");
    check(
        &[file("ras.json", missing)],
        "ranks-fell-silent [6] 192.0.2.1",
    );
    let behind_at = |count: u64| ras_answer(move |rank| Some(count - u64::from(rank == 6)));
    check(
        &with_job(behind_at(50) + &behind_at(50)),
        "rank-late [6] tr1",
    );
    check(&with_job(behind_at(50) + &behind_at(90)), "");
    check(&with_job(ras_answer(|_| Some(50))), "");
}

#[test]
fn ras_as_text_is_read_too_and_its_ranks_count_within_their_communicator() {
    let status = |body: &str| {
        format!(
            "Communicators... (0.01s)\n=============\n\n\
             Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors\n\
             \x20   0         4         1         4         4        16   RUNNING  MISMATCH\n\n\
             Errors\n======\n\nWarnings\n========\n\n{body}"
        )
    };
    let behind = "#0-1 (00aa) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n  \
                  3 ranks have launched up to operation 50\n  \
                  Rank 2 has launched up to operation 49 -- GPU 2 managed by process 702 on node 192.0.2.1\n";
    check_log(status(behind), "rank-late [6] tr1");
    let ahead = behind.replace("AllReduce", "Broadcast").replace("49", "51");
    let diverged = behind.to_owned() + &ahead.replace("#0-1 (00aa) MISMATCH\n", "");
    check_log(status(&diverged), "collective-mismatch [6] tr1");
    check_log(status(""), "");
}

#[test]
fn the_ranks_of_an_earlier_run_in_the_file_are_not_compared() {
    let first_run =
        start_up() + &for_ranks(all_but(&[6]), timeout) + &idle(6) + &summary("tr0", 1, -6);
    let steps = "step 1 loss 2.0\n".repeat(3);
    let second_run = format!("NCCL version 2.27.3+cuda12.9\n{}{steps}", start_up());
    let text = first_run + &second_run + &for_ranks(0..WORLD, timeout);
    check(&[file("job.log", text)], "no-rank-late []");
}

#[test]
fn a_planted_late_rank_is_found_whatever_the_order_of_the_lines() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let late = random.u32(..WORLD);
        let shuffled = |text: String, random: &mut fastrand::Rng| {
            let mut lines: Vec<_> = text.lines().collect();
            random.shuffle(&mut lines);
            lines.join("\n") + "\n"
        };
        let waits = for_ranks(all_but(&[late]), timeout) + &idle(late);
        let text = shuffled(start_up(), &mut random) + &shuffled(waits, &mut random);
        let wanted = format!("rank-late [{late}] tr{}", late / 4);
        check(&[file("job.log", text)], &wanted);
    }
}

#[test]
fn a_requeued_job_is_judged_by_its_last_attempt() {
    let first = for_ranks(0..WORLD, timeout).replace("SeqNum=50", "SeqNum=90");
    let second = start_up().replace("tr", "sp") + &for_ranks(all_but(&[6]), timeout);
    check_log(first + &second, "ranks-fell-silent [6] sp1");
}

#[test]
fn the_logs_of_two_jobs_are_not_compared() {
    let job = |number: &str| for_ranks(0..4, timeout).replace("SeqNum=50", number);
    let files = [
        file("a.out", job("SeqNum=7")),
        file("b.out", job("SeqNum=9")),
    ];
    assert!(check(&files, "collective-timeout []").notes[0].contains("several jobs"));
}

#[test]
fn ranks_that_count_within_smaller_groups_are_not_taken_for_global_ones() {
    let unprefixed = |rank| timeout(rank % 4).replace(&format!("[rank{}]:", rank % 4), "");
    let behind = unprefixed(1).replace("SeqNum=50", "SeqNum=9");
    check_log(
        for_ranks(0..WORLD, unprefixed) + &behind,
        "collective-timeout []",
    );
}

#[test]
fn a_rank_that_was_asked_for_a_dump_has_not_waited() {
    let in_subgroup = |rank| timeout(rank).replace(&format!("[Rank {rank}]"), "[Rank 99]");
    let asked = idle(6).replace("signal.", "signal due to a collective timeout from rank 0.");
    check_log(
        for_ranks(all_but(&[6]), in_subgroup) + &asked,
        "ranks-fell-silent [6] tr1",
    );
}

#[test]
fn the_schedulers_word_names_the_dead_node_and_not_the_one_that_printed_it() {
    let cancelled = |why| {
        format!(
            "slurmstepd: error: *** JOB 7 ON tr0 CANCELLED AT 2026-05-01T08:00:00 DUE TO {why} ***\n"
        )
    };
    let silent_node = for_ranks(all_but(&[8, 9, 10, 11]), timeout);
    let report = check_log(
        silent_node + &cancelled("NODE FAILURE"),
        "ranks-fell-silent [8, 9, 10, 11] tr2",
    );
    assert_eq!(report.exclude.as_deref(), Some("tr2"));
    let report = check_log(
        cancelled("TIME LIMIT") + &summary("tr3", 14, -9),
        "time-limit []",
    );
    assert_eq!(report.exclude, None);
}

#[test]
fn a_rank_that_was_killed_for_memory_is_named_and_its_node_is_not_excluded() {
    let text =
        summary("tr3", 14, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n";
    assert_eq!(check_log(text, "host-out-of-memory [14] tr3").exclude, None);
}

#[test]
fn a_silent_rank_is_placed_by_the_ranks_beside_it_in_its_nodes_log() {
    let of_node = |node: u32| {
        let ranks = all_but(&[7]).into_iter().filter(|rank| rank / 4 == node);
        file(&format!("node{node}.log"), for_ranks(ranks, timeout))
    };
    check(&[0, 1, 2, 3].map(of_node), "ranks-fell-silent [7] node1");
}

#[test]
fn the_dumps_of_a_job_that_succeeded_blame_nobody_for_being_taken_earlier() {
    let all: &[u32] = &[0, 1, 2];
    let at = |rank, number| dump(rank, &[("0", all, number, true)]);
    check(
        &[
            at(0, 8),
            at(1, 8),
            at(2, 7),
            file("job.log", "Training complete\n"),
        ],
        "",
    );
}

#[test]
fn ras_that_only_counts_its_dead_is_no_clean_log() {
    let dead = "DEAD\n  16 job processes are considered dead (unreachable via the RAS network)\n";
    check(&[file("ras.txt", dead)], "ranks-fell-silent []");
}

#[test]
fn the_logs_of_a_jobs_nodes_one_after_another_are_not_several_runs() {
    let of_node = |node: u32, trouble: String| {
        let own = |line: &&str| line.starts_with(&format!("tr{node}:"));
        let start_up: Vec<_> = start_up().lines().filter(own).map(String::from).collect();
        let steps = "step 1 loss 2.0\n".repeat(3);
        let end = summary(&format!("tr{node}"), 4 * node, -6);
        format!(
            "NCCL version 2.27.3+cuda12.9\n{}\n{steps}{trouble}{end}",
            start_up.join("\n")
        )
    };
    let waits = |node: u32| of_node(node, for_ranks(4 * node..4 * node + 4, timeout));
    let text = waits(0) + &of_node(1, raised("[rank6]: ", ECC)) + &waits(2) + &waits(3);
    check(&[file("job.log", text)], "ecc-uncorrected [6] tr1/gpu6");
}

#[test]
fn no_mixture_of_rank_lines_with_wild_numbers_breaks_the_report() {
    let all: &[u32] = &[0, 1, 2, 3];
    let logs = [
        start_up() + &for_ranks(0..3, timeout) + &idle(3) + &summary("tr0", 1, -9),
        raised("2: [rank9]: ", ECC) + "srun: error: tr2: tasks 2-3: Killed\n",
        ras_answer(|rank| (rank != 6).then_some(u64::from(rank % 2))),
        dump(1, &[("0", all, 8, false), ("5", all, 2, true)]).1,
    ];
    let wild = ["0", "1", "70000", "4294967295", "18446744073709551615"];
    for seed in 0..std::env::var("FUZZ_ROUNDS").map_or(60, |rounds| rounds.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let damaged = |number: usize| {
            let mut text = random.choice(&logs).unwrap().clone();
            for _ in 0..3 {
                let digits = text.match_indices(|letter: char| letter.is_ascii_digit());
                let at = random
                    .choice(digits.map(|(at, _)| at).collect::<Vec<_>>())
                    .unwrap();
                text.replace_range(at..=at, random.choice(wild).unwrap());
            }
            file(&format!("node{number}_{number}"), text)
        };
        let files: Vec<_> = (0..3).map(damaged).collect();
        for finding in triage(&files).findings {
            assert!(!finding.evidence.is_empty(), "seed {seed}: {finding:?}");
        }
    }
}
