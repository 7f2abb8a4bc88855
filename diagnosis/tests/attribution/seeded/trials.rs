//! Whole experiments on a seeded fleet, with a job that is only a chance of failing.

use fleet_diagnosis::{Evidence, Experiment, Placement, Report};
use fleet_proto::observation::Fact;
use fleet_proto::{
    Capability, Driver, Ending, Gpu, Inventory, Job, JobEnd, Member, Observation, Ready,
    ReproduceSpec, Run, Task, ending,
};

/// The card that experiments name as their suspect.
pub const SUSPECT: &str = "n1/gpu1";
pub const MAX_TRIALS: u32 = 200;

/// Nodes n1, n2 and so on. Even nodes have one model and odd nodes another, unless they are alike.
#[derive(Clone, Copy)]
pub struct Fleet {
    nodes: u32,
    cards_a_node: u32,
    is_alike: bool,
    /// With 0, the nodes have no label. Otherwise they fill the racks r1, r2 and so on.
    nodes_a_rack: u32,
}

impl Fleet {
    pub const fn new(nodes: u32, cards_a_node: u32) -> Self {
        Self {
            nodes,
            cards_a_node,
            is_alike: false,
            nodes_a_rack: 0,
        }
    }

    pub const fn alike(nodes: u32, cards_a_node: u32) -> Self {
        Self {
            is_alike: true,
            ..Self::new(nodes, cards_a_node)
        }
    }

    pub const fn in_racks_of(self, nodes_a_rack: u32) -> Self {
        Self {
            nodes_a_rack,
            ..self
        }
    }

    fn inventory(self, number: u32) -> Inventory {
        let rack = (number - 1).checked_div(self.nodes_a_rack);
        let label = rack.map(|rack| ("rack".into(), format!("r{}", rack + 1)));
        let (arch, memory_mib) = if number.is_multiple_of(2) && !self.is_alike {
            ("sm_75", 8192)
        } else {
            ("sm_86", 24576)
        };
        let gpu = |index| Gpu {
            index,
            uuid: format!("GPU-{number}-{index}"),
            model: arch.into(),
            arch: arch.into(),
            memory_mib,
            ..Gpu::default()
        };
        Inventory {
            node: format!("n{number}"),
            job_user: "user".into(),
            labels: label.into_iter().collect(),
            capabilities: vec![Capability::WideTrials.into()],
            gpus: (0..self.cards_a_node).map(gpu).collect(),
            driver: Some(Driver {
                version: "550.1".into(),
                ..Driver::default()
            }),
            ..Inventory::default()
        }
    }
}

/// A job on one card, with nothing varied.
pub fn spec(suspect: Option<&str>) -> ReproduceSpec {
    ReproduceSpec {
        job: Some(Job {
            command: vec!["job".into()],
            directory: "/".into(),
        }),
        suspects: suspect.into_iter().map(Into::into).collect(),
        gpus: 1,
        max_trials: MAX_TRIALS,
        ..ReproduceSpec::default()
    }
}

/// A job on that many nodes, with that many cards on each.
pub fn wide_spec(trial_nodes: u32, gpus: u32) -> ReproduceSpec {
    ReproduceSpec {
        trial_nodes,
        gpus,
        ..spec(None)
    }
}

/// Runs an experiment whose trials all pass. `seconds` is given a placement and the trial's number.
pub fn timed_experiment(
    spec: &ReproduceSpec,
    fleet: Fleet,
    mut seconds: impl FnMut(&Placement<'_>, u32) -> f64,
) -> Report {
    let mut number = 0;
    run_trials(spec, fleet, |placement| {
        number += 1;
        JobEnd {
            exit_status: Some(0),
            ms: (1000.0 * seconds(placement, number)) as u64,
            ..JobEnd::default()
        }
    })
}

/// Runs an experiment in which each trial fails with the `chance` of its placement.
pub fn experiment(
    seed: u64,
    spec: &ReproduceSpec,
    fleet: Fleet,
    chance: impl Fn(&Placement<'_>) -> f64,
) -> Report {
    let mut random = fastrand::Rng::with_seed(seed);
    run_trials(spec, fleet, |placement| {
        let failed = random.f64() < chance(placement);
        JobEnd {
            exit_status: Some(failed.into()),
            ..JobEnd::default()
        }
    })
}

/// Runs an experiment, in which `job` says how each trial ends on all of its nodes.
pub fn run_trials(
    spec: &ReproduceSpec,
    fleet: Fleet,
    mut job: impl FnMut(&Placement<'_>) -> JobEnd,
) -> Report {
    run_trials_by_node(spec, fleet, |trial| vec![job(trial); trial.shares.len()])
}

/// The same, where `job` gives an end for each of the trial's nodes.
pub fn run_trials_by_node(
    spec: &ReproduceSpec,
    fleet: Fleet,
    mut job: impl FnMut(&Placement<'_>) -> Vec<JobEnd>,
) -> Report {
    let mut evidence = Evidence::new((1..=fleet.nodes).map(|number| fleet.inventory(number)));
    for node in evidence.nodes.values_mut() {
        node.surveyed = true;
    }
    let mut done = 0;
    while done < spec.max_trials {
        let most = spec.parallel.clamp(1, spec.max_trials - done) as usize;
        let mut wave = Vec::new();
        for placement in Experiment::new(spec, &evidence).next(most, &|_| true) {
            done += 1;
            wave.push((done, placement.tasks(spec, done), job(&placement)));
        }
        if wave.is_empty() {
            break;
        }
        for (number, tasks, ends) in wave {
            run_step(&mut evidence, number, tasks, ends);
        }
    }
    Experiment::new(spec, &evidence).report(&Run::default())
}

/// Gives the evidence what a coordinator and its agents would, for one trial.
fn run_step(evidence: &mut Evidence, number: u32, mut tasks: Vec<Task>, ends: Vec<JobEnd>) {
    let count = tasks.len() as u32;
    for (index, task) in (0..).zip(&mut tasks) {
        task.id = format!("{number}-{index}");
        let member = Member {
            step: format!("{number}-0"),
            index,
            count,
            passive: false,
        };
        task.member = (count > 1).then(|| Box::new(member));
        evidence.add_task(task.clone());
    }
    for (task, end) in tasks.into_iter().zip(ends) {
        let ready = Fact::Ready(Ready::default());
        let completed = Fact::Ending(Ending::new(ending::Kind::Completed, ""));
        for fact in [ready, Fact::JobEnd(end), completed] {
            let observation = Observation {
                task: task.id.clone(),
                fact: Some(fact),
                ..Observation::default()
            };
            evidence.observe(&task.node, &observation);
        }
    }
}

/// Whether a trial uses that device, or any device of that node.
pub fn on(placement: &Placement<'_>, device_or_node: &str) -> bool {
    placement.nodes().any(|node| node == device_or_node)
        || placement.devices().iter().any(|id| id == device_or_node)
}
