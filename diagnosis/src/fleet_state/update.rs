//! What a run, or a line of a kernel's log, has to say of each subject.

use std::collections::{HashMap, HashSet};

use fleet_proto::digest::{hex, sha256};
use fleet_proto::text::{command_line, shorten};
use fleet_proto::{BurnInSpec, CardEvent, Inventory, ReproduceSpec, Run, Test, ids};

use super::{Fault, Rigour, is_mere_absence, state, subject_of, subject_of_node};
use crate::{
    Cause, Confidence, Device, DeviceKind, Evidence, Finding, Meanings, Open, Report, Tested,
    TrialOutcome, Verdict, codes, timestamp,
};

/// What the rules need for a comparison.
pub const ENOUGH_PEERS: usize = 4;
/// A job that failed in half of its trials would pass this many once in 1,000 times.
const CLEAN_TRIALS: usize = 10;
const ENOUGH_NODES: usize = 3;
const LONGEST_TEXT: usize = 600;
const OF_THE_SUITE: [codes::Code; 3] = [
    codes::DIFFERS_FROM_SPEC,
    codes::BELOW_SPEC,
    codes::HOTTER_THAN_PEERS,
];
/// They are the environment's, but show only under load.
const OF_A_LOAD: [codes::Code; 3] = [
    codes::ROOM_TOO_HOT,
    codes::HELD_BACK_TOGETHER,
    codes::BELOW_RATING,
];

pub struct StateUpdate {
    pub(super) subject: String,
    pub(super) place: String,
    /// `None` adds faults, and settles none.
    pub(super) verdict: Option<Verdict>,
    pub(super) rigour: Rigour,
    pub(super) faults: Vec<Fault>,
    pub(super) tested: Option<Tested>,
    pub(super) card: Option<Box<Device>>,
    /// When its run began.
    pub(super) time: String,
}

impl StateUpdate {
    fn of_node(name: &str, verdict: Option<Verdict>, rigour: Rigour, faults: Vec<Fault>) -> Self {
        let subject = subject_of_node(name);
        let place = name.into();
        Self {
            subject,
            place,
            verdict,
            rigour,
            faults,
            tested: None,
            card: None,
            time: String::new(),
        }
    }

    fn of_device(
        device: &Device,
        verdict: Option<Verdict>,
        rigour: Rigour,
        faults: Vec<Fault>,
    ) -> Self {
        let (tests, errors, coverage, telemetry, health, control_for) = Default::default();
        let card = (!faults.is_empty()).then(|| {
            Box::new(Device {
                tests,
                errors,
                coverage,
                telemetry,
                health,
                control_for,
                speeds: None,
                ..device.clone()
            })
        });
        Self {
            subject: subject_of(device),
            card,
            ..Self::of_node(&device.id, verdict, rigour, faults)
        }
    }
}

fn bits(tests: impl IntoIterator<Item = Test>) -> u64 {
    tests
        .into_iter()
        .fold(0, |bits, test| bits | 1 << test as u32)
}

fn open(seed: &str, unix_ms: u64, run: Option<u64>, retest: Option<String>) -> Option<Open> {
    let id = hex(&sha256(format!("{unix_ms} {run:?} {seed}").as_bytes())[..6]);
    Some(Open {
        id,
        since: timestamp(unix_ms),
        run,
        retest,
        acknowledgement: None,
    })
}

/// Those without which a job's fault may not show.
fn options(spec: &ReproduceSpec) -> String {
    let flags = [
        (spec.heat, "--heat"),
        (spec.compare_output, "--compare-output"),
        (spec.hang, "--hang"),
    ];
    let mut words: Vec<String> = flags
        .into_iter()
        .filter(|it| it.0)
        .map(|it| it.1.into())
        .collect();
    words.extend((spec.gpus > 1).then(|| format!("--gpus={}", spec.gpus)));
    words.extend((spec.timeout_ms > 0).then(|| format!("--timeout={}ms", spec.timeout_ms)));
    words.extend(
        spec.vary
            .iter()
            .map(|it| format!("--vary={}={}", it.name, it.values.join(","))),
    );
    if words.is_empty() {
        String::new()
    } else {
        format!(" {}", command_line(&words))
    }
}

/// Each of its subjects keeps a copy, which must not grow with their number.
fn brief(finding: &Finding) -> Finding {
    let mut finding = finding.clone();
    let cut = |text: &mut String| *text = shorten(text, LONGEST_TEXT);
    finding.evidence.retain(|_| {
        finding.cause == Cause::Hardware || finding.devices.len() + finding.nodes.len() == 1
    });
    finding
        .evidence
        .iter_mut()
        .map(|it| &mut it.text)
        .chain([&mut finding.summary, &mut finding.next_step])
        .for_each(cut);
    finding
        .replay
        .take_if(|command| command.len() > LONGEST_TEXT);
    finding
}

/// A run's findings with no culprits, and for each name, the numbers of those that blame it.
struct Index<'a> {
    bare: Vec<Finding>,
    blaming: HashMap<&'a str, Vec<usize>>,
    first_with_code: HashMap<&'a str, usize>,
}

impl<'a> Index<'a> {
    fn new(run: &Run, report: &'a Report) -> Self {
        let mut index = Self {
            bare: Vec::new(),
            blaming: HashMap::new(),
            first_with_code: HashMap::new(),
        };
        for (number, finding) in report.findings.iter().enumerate() {
            let culprits = || finding.devices.iter().chain(&finding.nodes);
            culprits().for_each(|name| index.blaming.entry(name).or_default().push(number));
            index.first_with_code.entry(&finding.code).or_insert(number);
            let retest = match (run.reproduce(), culprits().count()) {
                (Some(spec), _) => {
                    let suspects = culprits().cloned().collect::<Vec<_>>().join(",");
                    let command = spec
                        .job
                        .as_ref()
                        .map(|job| command_line(&job.command))
                        .unwrap_or_default();
                    format!(
                        "fleetctl reproduce --suspect {suspects}{} -- {command}",
                        options(spec)
                    )
                }
                (None, 1 | 2) => {
                    let only = culprits().cloned().collect::<Vec<_>>().join(",");
                    format!("fleetctl burn-in --retest {} --only {only}", run.id)
                }
                (None, _) => format!("fleetctl burn-in --retest {}", run.id),
            };
            let ended_ms = run.ended_unix_ms.unwrap_or(run.started_unix_ms);
            let seed = number.to_string();
            let open = open(&seed, ended_ms, Some(run.id), Some(retest));
            index.bare.push(Finding {
                devices: Vec::new(),
                nodes: Vec::new(),
                open,
                ..brief(finding)
            });
        }
        index
    }

    fn blaming(&self, name: &str) -> impl Iterator<Item = Finding> {
        let name = name.to_owned();
        let numbers = self.blaming.get(&*name).into_iter().flatten();
        numbers.map(move |&number| match name.contains('/') {
            true => Finding {
                devices: vec![name.clone()],
                ..self.bare[number].clone()
            },
            false => Finding {
                nodes: vec![name.clone()],
                ..self.bare[number].clone()
            },
        })
    }

    /// A device may have its verdict from a finding that blames its node, or no one.
    fn about(&self, device: &Device) -> Vec<Finding> {
        let mut findings: Vec<_> = self.blaming(&device.id).collect();
        if let Some(code) = device
            .reason
            .as_ref()
            .filter(|code| findings.iter().all(|it| it.code != **code))
        {
            let of_no_one = || {
                self.first_with_code
                    .get(&**code)
                    .map(|&number| self.bare[number].clone())
            };
            findings.extend(
                self.blaming(&device.node)
                    .find(|it| it.code == *code)
                    .or_else(of_no_one),
            );
        }
        findings
    }
}

pub fn updates_of_run(run: &Run, evidence: &Evidence, report: &Report) -> Vec<StateUpdate> {
    let index = Index::new(run, report);
    let words = match (run.burn_in(), run.reproduce()) {
        (Some(spec), _) => of_burn_in(run, spec, report, &index),
        (_, Some(spec)) => of_trials(spec, evidence, report, &index),
        _ => Vec::new(),
    };
    let time = timestamp(run.started_unix_ms);
    words
        .into_iter()
        .map(|word| StateUpdate {
            time: time.clone(),
            ..word
        })
        .collect()
}

/// What it takes to clear a finding that a test of that rigour gave.
fn fault(finding: Finding, verdict: Verdict, given: &Rigour, failed_tests: u64) -> Fault {
    let mut needs = Rigour {
        suite: given
            .suite
            .clone()
            .filter(|_| OF_THE_SUITE.iter().any(|code| code.id == finding.code)),
        peers: if crate::needs_peers(&finding.code) {
            given.peers.min(ENOUGH_PEERS)
        } else {
            0
        },
        neighbours: match () {
            () if finding.code == codes::LINK_DAMAGES_COPIES.id => 2,
            () if finding.nodes.is_empty() => 0,
            () => given.neighbours,
        },
        nodes: if crate::needs_majority(&finding.code) {
            given.nodes.min(ENOUGH_NODES)
        } else {
            0
        },
        whole_node: given.whole_node && !finding.nodes.is_empty() && !is_mere_absence(&finding),
        ..Rigour::default()
    };
    if finding.cause == Cause::Hardware || OF_A_LOAD.iter().any(|code| code.id == finding.code) {
        let shown = Some(given.tests & failed_tests).filter(|&tests| tests != 0);
        needs.tests = shown.unwrap_or(given.tests & !bits([Test::Retention]));
        needs.budget_seconds = given.budget_seconds;
    }
    let verdict = if finding.cause == Cause::Hardware {
        verdict.min(Verdict::Suspect)
    } else {
        verdict.max(Verdict::Suspect)
    };
    Fault {
        finding,
        verdict,
        needs,
        logged: None,
    }
}

fn of_burn_in(
    run: &Run,
    spec: &BurnInSpec,
    report: &Report,
    index: &Index<'_>,
) -> Vec<StateUpdate> {
    let time = timestamp(run.ended_unix_ms.unwrap_or(run.started_unix_ms));
    let tested = Tested {
        run: run.id,
        time,
        suite: spec.suite.clone(),
        every_test: spec.is_whole_suite(),
    };
    let was_loaded =
        |device: &&Device| device.kind == DeviceKind::Gpu && device.verdict != Verdict::Untested;
    let mut of_model = HashMap::<_, usize>::new();
    report
        .devices
        .iter()
        .filter(was_loaded)
        .for_each(|it| *of_model.entry(&it.model).or_default() += 1);
    let only: HashSet<_> = spec.only.iter().collect();
    let mut by_node: HashMap<_, _> = report
        .devices
        .chunk_by(|left, right| left.node == right.node)
        .map(|it| (&it[0].node, it))
        .collect();

    let nodes = by_node
        .values()
        .filter(|devices| devices.iter().any(|it| was_loaded(&it)))
        .count();

    let mut words = Vec::new();
    for node in &report.nodes {
        let devices = by_node.remove(&node.name).unwrap_or_default();
        let peers = |device: &Device| of_model.get(&device.model).copied().unwrap_or(0);
        let given = Rigour {
            tests: bits(spec.tests.iter().map(|plan| plan.test())),
            budget_seconds: spec.duration_ms as f64 / 1000.0,
            suite: Some(spec.suite.clone()),
            peers: devices.iter().map(peers).max().unwrap_or(0),
            neighbours: devices.iter().filter(was_loaded).count(),
            whole_node: spec.gpus && (only.is_empty() || only.contains(&node.name)),
            nodes,
            job: None,
        };
        for device in devices {
            let failed = || {
                bits(
                    device
                        .tests
                        .iter()
                        .filter(|it| it.wrong > 0)
                        .filter_map(|it| it.name.parse().ok()),
                )
            };
            // Its node may lack cuBLAS, or have an agent that is too old for a test.
            let has_run = |test: &Test| device.tests.iter().any(|it| it.name == test.name());
            let left_out = bits(Test::all().filter(|test| !test.is_basic() && !has_run(test)));
            let given = Rigour {
                tests: given.tests & !left_out,
                ..given.clone()
            };
            let faults = index
                .about(device)
                .into_iter()
                .map(|it| fault(it, device.verdict, &given, failed()));
            let faults: Vec<_> = faults.collect();
            // Only a card that it loaded counts among its peers.
            let given = Rigour {
                peers: peers(device),
                ..given
            };
            // A card that its node's fault kept from passing has had no test of its own.
            let has_own_verdict =
                faults.is_empty() || faults.iter().any(|it| it.finding.nodes.is_empty());
            let tested = Some(tested.clone())
                .filter(|_| device.verdict != Verdict::Untested && has_own_verdict);
            words.push(StateUpdate {
                tested,
                ..StateUpdate::of_device(device, Some(device.verdict), given, faults)
            });
        }
        let faults = index.blaming(&node.name).filter(|it| !is_mere_absence(it));
        // The node's verdict may be that of a card which has nothing to do with the finding.
        let fails_for = |code: &String| {
            let mut failed = devices
                .iter()
                .filter(|it| it.verdict == Verdict::Fail)
                .peekable();
            failed.peek().is_none() || failed.any(|it| it.reason.as_ref() == Some(code))
        };
        let verdict = |it: &Finding| {
            if fails_for(&it.code) {
                node.verdict
            } else {
                Verdict::Suspect
            }
        };
        let faults = faults
            .map(|it| (verdict(&it), it))
            .map(|(verdict, it)| fault(it, verdict, &given, 0))
            .collect();
        let was_tested =
            !devices.is_empty() && devices.iter().all(|it| it.verdict != Verdict::Untested);
        words.push(StateUpdate::of_node(
            &node.name,
            was_tested.then_some(Verdict::Pass),
            given,
            faults,
        ));
    }
    words
}

fn of_trials(
    spec: &ReproduceSpec,
    evidence: &Evidence,
    report: &Report,
    index: &Index<'_>,
) -> Vec<StateUpdate> {
    let rigour = Rigour {
        job: report
            .job
            .as_ref()
            .map(|job| job.name.clone() + &options(spec)),
        ..Rigour::default()
    };
    let mut passes = HashMap::<_, usize>::new();
    let mut failed = HashSet::new();
    for trial in &report.trials {
        let node = trial.devices.first().map(|id| ids::node_of(id));
        for name in trial.devices.iter().map(String::as_str).chain(node) {
            *passes.entry(name).or_default() +=
                usize::from(trial.outcome == TrialOutcome::Pass && (trial.heated || !spec.heat));
            failed.extend(Some(name).filter(|_| trial.outcome == TrialOutcome::Fail));
        }
    }
    let verdict = |name: &str| {
        (passes.get(name) >= Some(&CLEAN_TRIALS) && !failed.contains(name)).then_some(Verdict::Pass)
    };
    let faults = |name: &str| {
        let fault = |finding: Finding| {
            let is_sure = finding.confidence == Confidence::Confirmed;
            Fault {
                verdict: if is_sure {
                    Verdict::Fail
                } else {
                    Verdict::Suspect
                },
                needs: rigour.clone(),
                logged: None,
                finding,
            }
        };
        index
            .blaming(name)
            .filter(|it| it.cause == Cause::Hardware)
            .map(fault)
            .collect()
    };
    let mut words = Vec::new();
    for (name, node) in evidence.nodes.iter().filter(|(name, _)| {
        passes.contains_key(name.as_str())
            || index.blaming.keys().any(|it| ids::node_of(it) == *name)
    }) {
        words.push(StateUpdate::of_node(
            name,
            verdict(name),
            rigour.clone(),
            faults(name),
        ));
        let of_card = |card: &Device| {
            StateUpdate::of_device(card, verdict(&card.id), rigour.clone(), faults(&card.id))
        };
        words.extend(state::devices(&node.inventory).iter().map(of_card));
    }
    words
}

/// Of a fault that a node's driver has logged. No test has confirmed it, so the card is only suspect.
pub fn update_of_fault(inventory: &Inventory, event: &CardEvent) -> Option<StateUpdate> {
    let meaning = Meanings::built_in()
        .get(&event.code)
        .filter(|_| event.kind() == fleet_proto::card_event::Kind::Fault)?;
    let card = state::devices(inventory)
        .into_iter()
        .find(|it| it.id == event.device)?;
    let retest = Some(format!("fleetctl burn-in --only {}", card.id));
    let finding = Finding {
        next_step: meaning.next_step.replace("NODE", &card.node),
        open: open(
            &format!("{} {}", event.uuid, event.code),
            event.unix_ms,
            None,
            retest,
        ),
        ..meaning
            .finding(Confidence::Confirmed)
            .on_device(&card.id)
            .citing([event.text.clone()])
    };
    let tests =
        bits(Test::all().filter(|test| test.is_basic())) & !bits([Test::Retention, Test::Peer]);
    let faults = vec![Fault {
        finding,
        verdict: Verdict::Suspect,
        needs: Rigour {
            tests,
            ..Rigour::default()
        },
        logged: Some(timestamp(event.unix_ms)),
    }];
    Some(StateUpdate::of_device(
        &card,
        None,
        Rigour::default(),
        faults,
    ))
}
