//! Whole experiments on seeded fleets, with a job that is only a chance of failing.

use fleet_diagnosis::{Evidence, Experiment, Placement, Report};
use fleet_proto::observation::Fact;
use fleet_proto::{
    Driver, Ending, Gpu, Inventory, Job, JobEnd, Observation, ReproduceSpec, Run, Task, ending,
};

pub const SUSPECT: &str = "n1/gpu1";

pub fn spec(suspect: Option<&str>) -> ReproduceSpec {
    let job = Some(Job {
        command: vec!["job".into()],
        directory: "/".into(),
    });
    ReproduceSpec {
        job,
        suspects: suspect.into_iter().map(Into::into).collect(),
        gpus: 1,
        max_trials: 200,
        ..ReproduceSpec::default()
    }
}

/// Even nodes have one model and odd nodes another.
fn node(number: u32, cards: u32) -> Inventory {
    let (arch, memory_mib) = [("sm_75", 8192), ("sm_86", 24576)][number as usize % 2];
    let gpu = |index| Gpu {
        index,
        uuid: format!("GPU-{number}-{index}"),
        model: arch.into(),
        arch: arch.into(),
        memory_mib,
        ..Gpu::default()
    };
    let driver = Some(Driver {
        version: "550.1".into(),
        ..Driver::default()
    });
    Inventory {
        node: format!("n{number}"),
        job_user: "user".into(),
        gpus: (0..cards).map(gpu).collect(),
        driver,
        ..Inventory::default()
    }
}

pub fn experiment(
    seed: u64,
    spec: &ReproduceSpec,
    [nodes, cards]: [u32; 2],
    chance: impl Fn(&Placement<'_>) -> f64,
) -> Report {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut evidence = Evidence::new((1..=nodes).map(|number| node(number, cards)));
    evidence
        .nodes
        .values_mut()
        .for_each(|node| node.surveyed = true);
    for number in 1..=spec.max_trials {
        let Some(next) = Experiment::new(spec, &evidence).next(1, &|_| true).pop() else {
            break;
        };
        let failed = random.f64() < chance(&next);
        let task = Task {
            id: number.to_string(),
            ..next.task(spec, number)
        };
        evidence.add_task(task.clone());
        let end = JobEnd {
            exit_status: Some(failed.into()),
            ..JobEnd::default()
        };
        for fact in [
            Fact::JobEnd(end),
            Fact::Ending(Ending::new(ending::Kind::Completed, "")),
        ] {
            evidence.observe(
                &task.node,
                &Observation {
                    task: task.id.clone(),
                    fact: Some(fact),
                    ..Observation::default()
                },
            );
        }
    }
    Experiment::new(spec, &evidence).report(&Run::default())
}

pub fn on(placement: &Placement<'_>, device: &str) -> bool {
    placement.devices().iter().any(|id| id.starts_with(device))
}
