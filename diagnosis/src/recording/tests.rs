use std::sync::LazyLock;

use fleet_logs::Signatures;
use fleet_proto::observation::Fact;
use fleet_proto::recording_end::Stopper;
use fleet_proto::{
    Clue, Collectives, Gpu, Inventory, Job, JobEnd, JobSnapshot, NodeSnapshot, Observation,
    ProcessSnapshot, RecordingEnd, RecordingStart, Spread, Stack, Stall, TelemetryWindow,
};
use prost::Message;

use super::*;

static SIGNATURES: LazyLock<Signatures> = LazyLock::new(|| Signatures::new(Vec::new()).unwrap());

const ILLEGAL: &str = "RuntimeError: CUDA error: an illegal memory access was encountered\n";
const PEER_GONE: &str = "RuntimeError: Connection closed by peer [192.0.2.1]:9\n";
/// What triage makes of that line.
const PEER_NAMED: &str = "connections-follow-node 192.0.2.1";

/// A running task of a step that has one on each of n0 and n1. Times are in seconds from its start.
fn task(number: u32, output: &str) -> RecordedTask {
    let start = RecordingStart {
        job: Some(Job {
            command: vec!["torchrun".into(), "my train.py".into()],
            ..Job::default()
        }),
        node: format!("n{number}"),
        task: number,
        tasks: 2,
        nodes: "n[0-1]".into(),
        ..RecordingStart::default()
    };
    RecordedTask {
        recorded: Recorded {
            start,
            ..Recorded::default()
        },
        state: TaskState::Running,
        logs: vec![fleet_logs::read("", output.as_bytes(), &SIGNATURES)],
    }
}

impl RecordedTask {
    fn ended(mut self, second: u64, status: i32, stopper: Stopper) -> Self {
        let job_end = JobEnd {
            exit_status: Some(status),
            ..JobEnd::default()
        };
        self.recorded.end = Some(RecordingEnd {
            job_end: Some(job_end),
            stopper: stopper.into(),
            unix_ms: second * 1000,
            ..RecordingEnd::default()
        });
        self.state = TaskState::Ended;
        self
    }

    fn exited(self, second: u64, status: i32) -> Self {
        self.ended(second, status, Stopper::Nobody)
    }

    fn cut_off(mut self, second: u64) -> Self {
        self.recorded.last_unix_ms = second * 1000;
        self.state = TaskState::CutOff;
        self
    }

    /// It was noticed at second 100, after 50 of silence.
    fn stalled(mut self, woke_second: Option<u64>) -> Self {
        self.recorded.stall = Some(Stall {
            number: 1,
            unix_ms: 100_000,
            quiet_ms: 50_000,
            woke_unix_ms: woke_second.map(|second| second * 1000),
            ..Stall::default()
        });
        self
    }
}

/// `wanted` lists each finding's code, followed by its nodes.
#[track_caller]
fn check<const N: usize>(tasks: [RecordedTask; N], wanted: &str) -> RecordingVerdict {
    let job = RecordedJob {
        tasks: tasks.into(),
        ..RecordedJob::default()
    };
    let verdict = judge_recording(Meanings::built_in(), &job, Vec::new());
    let mut words = Vec::new();
    for finding in &verdict.report.findings {
        words.push(finding.code.clone());
        words.extend(finding.nodes.clone());
    }
    assert_eq!(words.join(" "), wanted, "{:#?}", verdict.report);
    verdict
}

#[test]
fn a_step_has_one_outcome_on_all_its_nodes_and_its_first_failure_decides() {
    let passed = check([task(0, "").exited(9, 0), task(1, "").exited(9, 0)], "");
    assert_eq!(passed.outcome.result(), RunResult::Pass);
    assert_eq!(passed.outcome.cards.len(), 2);

    let stopped = task(0, "").ended(9, 143, Stopper::User);
    let failed = check([stopped, task(1, ILLEGAL).exited(5, 1)], "gpu-fault");
    assert_eq!(failed.outcome.result(), RunResult::Fail);
    assert!(failed.report.notes[0].contains("status 1 in task 1, on n1, after 5s"));
    let step = &failed.report.findings[0].next_step;
    assert!(
        step.contains("--trial-nodes=2 -- torchrun 'my train.py'`"),
        "{step}"
    );
}

#[test]
fn a_node_that_stops_writing_is_named_unless_it_was_killed_for_anothers_failure() {
    let lost = check(
        [task(0, PEER_GONE).exited(60, 1), task(1, "").cut_off(20)],
        &format!("recording-cut-off n1 {PEER_NAMED}"),
    );
    let step = &lost.report.findings[0].next_step;
    assert!(step.contains("`fleetctl burn-in --nodes n1 --suite standard`"));
    check(
        [task(0, ILLEGAL).exited(60, 1), task(1, "").cut_off(65)],
        "gpu-fault",
    );
    check(
        [task(0, "").cut_off(60), task(1, "").cut_off(60)],
        "recording-cut-off",
    );
    let stopped = task(0, "").ended(300, 143, Stopper::User);
    check([stopped, task(1, "").cut_off(20)], "recording-cut-off n1");
}

#[test]
fn a_full_disk_names_no_node() {
    let job = RecordedJob {
        tasks: vec![task(0, "").exited(60, 0), task(1, "").cut_off(20)],
        has_disk_failed: true,
        ..RecordedJob::default()
    };
    let report = judge_recording(Meanings::built_in(), &job, Vec::new()).report;
    assert_eq!(report.cause, Cause::None);
    assert!(report.notes[1].contains("could not be written"));
}

#[test]
fn the_node_that_only_ran_srun_is_no_suspect() {
    let mut client = task(0, "").stalled(None);
    let start = &mut client.recorded.start;
    start.tasks = 1;
    start.nodes = "n0".into();
    start.job.as_mut().unwrap().command[0] = "/usr/bin/srun".into();
    let report = check([client], "job-went-quiet").report;
    let step = &report.findings[0].next_step;
    assert!(
        step.contains("`fleetctl reproduce --hang --timeout=10m -- COMMAND`"),
        "{step}"
    );
}

#[test]
fn a_stall_counts_until_the_job_gets_over_it() {
    let stalled = |number, woke| task(number, "").stalled(woke);
    let hung = check([stalled(0, None), stalled(1, None)], "job-went-quiet");
    assert!(hung.stands_still);
    assert!(hung.report.findings[0].next_step.contains("--hang"));

    let woke = Some(110);
    let passed = [
        stalled(0, woke).exited(120, 0),
        stalled(1, woke).exited(120, 0),
    ];
    assert_eq!(check(passed, "").outcome.result(), RunResult::Pass);
    let failed = [stalled(0, woke).exited(120, 3), stalled(1, woke)];
    assert!(!check(failed, "unknown-failure").stands_still);
}

#[test]
fn only_collectives_on_one_node_show_that_rankless_processes_elsewhere_get_on() {
    for (progress, stands_still) in [(vec![1, 2], false), (Vec::new(), true)] {
        let mut tasks = vec![task(0, "").stalled(None), task(1, "").stalled(None)];
        let mut jobs = [JobSnapshot::default(), JobSnapshot::default()];
        jobs[0].ras = Some(Collectives {
            progress,
            ..Collectives::default()
        });
        // The first is seen in two places, and the second in one.
        for ((task, mut job), stacks) in tasks.iter_mut().zip(jobs).zip([2, 1]) {
            job.processes.push(ProcessSnapshot {
                stacks: vec![
                    Stack {
                        samples: 2,
                        ..Stack::default()
                    };
                    stacks
                ],
                ..ProcessSnapshot::default()
            });
            let snapshot = NodeSnapshot {
                node: task.node().into(),
                jobs: vec![job],
                ..NodeSnapshot::default()
            };
            task.recorded.stall.as_mut().unwrap().snapshot = Some(snapshot);
        }
        let job = RecordedJob {
            tasks,
            ..RecordedJob::default()
        };
        let verdict = judge_recording(Meanings::built_in(), &job, Vec::new());
        let listed = verdict.report.live.unwrap().jobs;
        assert!(
            listed
                .iter()
                .any(|job| job.state == crate::LiveState::Moving)
        );
        assert_eq!(verdict.stands_still, stands_still);
    }
}

#[test]
fn a_stall_explains_the_time_out_that_ends_it() {
    let timed_out = |second| task(0, PEER_GONE).stalled(Some(700)).exited(second, 1);
    let other = || task(1, "").stalled(Some(700));
    assert!(check([timed_out(705), other()], PEER_NAMED).stands_still);
    assert!(!check([timed_out(790), other()], PEER_NAMED).stands_still);
}

#[test]
fn a_task_that_has_timed_out_may_take_minutes_to_die() {
    let line = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n";
    let timed_out = |second| task(0, line).stalled(Some(700)).exited(second, 1);
    let other = || task(1, "").stalled(Some(700));
    assert!(check([timed_out(900), other()], "collective-timeout").stands_still);
    assert!(!check([timed_out(5000), other()], "collective-timeout").stands_still);
}

#[test]
fn a_task_that_does_not_answer_to_a_stall_is_the_suspect() {
    check(
        [task(0, "").stalled(None), task(1, "")],
        "recording-cut-off n1 job-went-quiet",
    );
}

#[test]
fn a_job_that_record_ended_has_failed_and_one_that_a_user_ended_has_not() {
    let result = |stopper, status| {
        let ended = |number| task(number, "").stalled(None).ended(120, status, stopper);
        let verdict = check([ended(0), ended(1)], "job-went-quiet");
        verdict.outcome.result()
    };
    assert_eq!(result(Stopper::Record, 143), RunResult::Fail);
    assert_eq!(result(Stopper::Record, 0), RunResult::Fail);
    assert_eq!(result(Stopper::User, 143), RunResult::NoEvidence);
    assert_eq!(result(Stopper::User, 0), RunResult::NoEvidence);
}

#[test]
fn a_missing_recording_is_said() {
    let notes = check([task(0, "").exited(9, 0)], "").report.notes;
    assert!(notes[1].contains("has none from n1"), "{notes:?}");
}

fn window(device: &str, celsius: f32) -> Observation {
    let window = TelemetryWindow {
        readings: 1,
        temperature_c: Some(Spread {
            min: celsius,
            mean: celsius,
            max: celsius,
        }),
        ..TelemetryWindow::default()
    };
    Observation {
        device: device.into(),
        fact: Some(Fact::Telemetry(window)),
        ..Observation::default()
    }
}

#[test]
fn tasks_that_each_see_their_own_card_as_the_first_keep_them_apart() {
    let with_card = |number: u32, celsius| {
        let mut task = task(number, "").exited(9, 0);
        let card = Gpu {
            uuid: format!("GPU-{number}"),
            pci_address: format!("0000:0{number}:00.0"),
            ..Gpu::default()
        };
        task.recorded.start.node = "n0".into();
        task.recorded.inventory = Inventory {
            node: "n0".into(),
            gpus: vec![card],
            ..Inventory::default()
        };
        task.recorded.cards = vec![0];
        task.recorded.observations = vec![window("n0/gpu0", celsius)];
        task
    };
    let cards = check([with_card(0, 50.0), with_card(1, 80.0)], "")
        .outcome
        .cards;
    let seen = cards
        .iter()
        .map(|card| (&*card.device, &*card.factors["temp_c"]));
    assert!(seen.eq([("n0/gpu0", "50"), ("n0/gpu1", "80")]), "{cards:?}");
}

#[test]
fn condensing_keeps_a_cards_hottest_reading_and_the_first_and_last_errors() {
    let mut windows: Vec<_> = (0..1000).map(|_| window("n0/gpu0", 50.0)).collect();
    windows[300] = window("n0/gpu0", 95.0);
    condense_observations(&mut windows, usize::MAX);
    let Some(Fact::Telemetry(merged)) = &windows[0].fact else {
        panic!("{:?}", windows[0]);
    };
    assert_eq!(
        (windows.len(), merged.temperature_c.unwrap().max),
        (501, 95.0)
    );

    let error = |line| Observation {
        fact: Some(Fact::Clue(Clue {
            line,
            ..Clue::default()
        })),
        ..Observation::default()
    };
    let mut storm: Vec<_> = (1..=1000).map(error).collect();
    condense_observations(&mut storm, 200);
    assert!(storm.iter().map(Message::encoded_len).sum::<usize>() <= 200);
    assert_eq!(
        (storm.first(), storm.last()),
        (Some(&error(1)), Some(&error(1000)))
    );
    condense_observations(&mut storm, 0);
    assert_eq!(storm, []);
}
