//! Whole experiments on a seeded fleet, with a job that is only a chance of failing.

use fleet_diagnosis::{Evidence, Experiment, Placement, Report};
use fleet_proto::observation::Fact;
use fleet_proto::{
    Driver, Ending, Gpu, Inventory, Job, JobEnd, Observation, ReproduceSpec, Run, Task, ending,
};

/// The card that experiments name as their suspect.
pub const SUSPECT: &str = "n1/gpu1";
pub const MAX_TRIALS: u32 = 200;

/// Nodes n1, n2 and so on. Even nodes have one model and odd nodes another.
#[derive(Clone, Copy)]
pub struct Fleet {
    nodes: u32,
    cards_a_node: u32,
}

impl Fleet {
    pub const fn new(nodes: u32, cards_a_node: u32) -> Self {
        Self {
            nodes,
            cards_a_node,
        }
    }

    fn inventory(self, number: u32) -> Inventory {
        let (arch, memory_mib) = if number.is_multiple_of(2) {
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

/// Runs an experiment, one trial at a time, in which `job` says how each trial ends.
pub fn run_trials(
    spec: &ReproduceSpec,
    fleet: Fleet,
    mut job: impl FnMut(&Placement<'_>) -> JobEnd,
) -> Report {
    let mut evidence = Evidence::new((1..=fleet.nodes).map(|number| fleet.inventory(number)));
    for node in evidence.nodes.values_mut() {
        node.surveyed = true;
    }
    for number in 1..=spec.max_trials {
        let Some(placement) = Experiment::new(spec, &evidence).next(1, &|_| true).pop() else {
            break;
        };
        let end = job(&placement);
        let task = Task {
            id: number.to_string(),
            ..placement.task(spec, number)
        };
        evidence.add_task(task.clone());
        let completed = Ending::new(ending::Kind::Completed, "");
        for fact in [Fact::JobEnd(end), Fact::Ending(completed)] {
            let observation = Observation {
                task: task.id.clone(),
                fact: Some(fact),
                ..Observation::default()
            };
            evidence.observe(&task.node, &observation);
        }
    }
    Experiment::new(spec, &evidence).report(&Run::default())
}

/// Whether a trial uses that device, or any device of that node.
pub fn on(placement: &Placement<'_>, device_or_node: &str) -> bool {
    placement
        .devices()
        .iter()
        .any(|id| id.starts_with(device_or_node))
}
