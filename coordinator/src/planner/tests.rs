use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::*;

use super::*;

struct World {
    spec: BurnInSpec,
    evidence: Evidence,
    bad: Vec<&'static str>,
    tasks: Vec<Task>,
    unsettled: BTreeSet<String>,
    starts: usize,
}

impl World {
    /// Each node is its name and its number of cards. One whose name starts with `busy` has gpu0 in use.
    fn new(nodes: &[(&str, u32)], bad: &[&'static str]) -> Self {
        let inventory = |&(name, cards): &(&str, u32)| {
            let obstacle = |index| {
                (name.starts_with("busy") && index == 0).then(|| Ending::new(Kind::Busy, ""))
            };
            let gpus = (0..cards)
                .map(|index| Gpu {
                    index,
                    power_limit_w: Some(100),
                    obstacle: obstacle(index),
                    ..Gpu::default()
                })
                .collect();
            let labels = [("rack".into(), name[..1].into())].into();
            Inventory {
                node: name.into(),
                labels,
                host: Some(Host::default()),
                gpus,
                ..Inventory::default()
            }
        };
        let tests = [Test::Heat, Test::March, Test::Vote]
            .map(|test| TestPlan {
                test: test.into(),
                min_rounds: 1,
                first_round: 0,
            })
            .into();
        let spec = BurnInSpec {
            gpus: true,
            tests,
            duration_ms: 900_000,
            seed: 9,
            ..BurnInSpec::default()
        };
        Self {
            spec,
            evidence: Evidence::new(nodes.iter().map(inventory)),
            bad: bad.into(),
            tasks: Vec::new(),
            unsettled: nodes.iter().map(|it| it.0.into()).collect(),
            starts: usize::MAX,
        }
    }

    fn plan(&mut self) -> Vec<Task> {
        let presence = &|node: &str| {
            if node == "offline" {
                Presence::Gone
            } else {
                Presence::Online
            }
        };
        let around = Surroundings {
            presence,
            limits: &[],
            others: &[],
            starts: self.starts,
        };
        let mut tasks = next(&self.spec, &self.evidence, &mut self.unsettled, &around).tasks;
        for task in &mut tasks {
            task.id = self.tasks.len().to_string();
            self.tasks.push(task.clone());
            self.evidence.add_task(task.clone());
        }
        tasks
    }

    fn finish(&mut self, task: &Task) {
        self.unsettled.insert(task.node.clone());
        let tally = |plan: &TestPlan| {
            Fact::Tally(Tally {
                test: plan.test,
                rounds: 9,
                checked: 1,
                planted: 1,
                planted_caught: 1,
                ..Tally::default()
            })
        };
        let mut facts = match task.stress() {
            Some(stress) => stress.tests.iter().map(tally).collect(),
            None => vec![Fact::Inventory(
                self.evidence.nodes[&task.node].inventory.clone(),
            )],
        };
        let errors = Miscompares {
            test: Test::March.into(),
            round: 5,
            temperature_c: Some(83),
            total: 1,
            samples: Vec::new(),
        };
        facts.extend(
            self.bad
                .contains(&task.device())
                .then_some(Fact::Miscompares(errors)),
        );
        for fact in facts
            .into_iter()
            .chain([Fact::Ending(Ending::new(Kind::Completed, ""))])
        {
            self.evidence.observe(
                &task.node,
                &Observation {
                    task: task.id.clone(),
                    fact: Some(fact),
                    ..Observation::default()
                },
            );
        }
    }

    /// Each wave of tasks, as text, until there are none.
    fn waves(&mut self) -> Vec<String> {
        let name = |task: &Task| match task.stress().map(|stress| stress.purpose()) {
            None => format!("?{}", task.node),
            Some(Purpose::First) => task.devices.join("-"),
            Some(Purpose::Together) => format!("together:{}", task.device()),
            Some(Purpose::Retest) => format!("retest:{}", task.device()),
            Some(Purpose::Control) => format!("control:{}", task.device()),
        };
        let wave = || {
            let tasks = self.plan();
            tasks.iter().for_each(|task| self.finish(task));
            (!tasks.is_empty()).then(|| tasks.iter().map(name).collect::<Vec<_>>().join(" "))
        };
        std::iter::from_fn(wave).collect()
    }
}

#[test]
fn a_retest_replays_the_failed_round_hot_beside_a_neighbour() {
    let mut world = World::new(&[("a", 1), ("b", 2), ("offline", 1)], &["b/gpu1"]);
    assert_eq!(
        world.waves(),
        [
            "?a ?b",
            "a/gpu0 b/gpu0 b/gpu1",
            "retest:b/gpu1",
            "control:b/gpu0"
        ]
    );
    for task in &world.tasks[5..] {
        let stress = task.stress().unwrap();
        let tests: Vec<_> = stress
            .tests
            .iter()
            .map(|plan| (plan.test(), plan.first_round))
            .collect();
        assert_eq!(
            (task.seed, tests, stress.heating.unwrap().until_c),
            (9, vec![(Test::Heat, 0), (Test::March, 5)], Some(83))
        );
    }
}

#[test]
fn an_agent_is_given_only_the_tests_that_it_knows() {
    let mut world = World::new(&[("new", 1), ("old", 1)], &[]);
    world.evidence.nodes.get_mut("new").unwrap().inventory.tests =
        Test::all().map(Into::into).collect();
    world.spec.tests.push(TestPlan {
        test: Test::Fp32Ranges.into(),
        min_rounds: 1,
        first_round: 0,
    });
    assert_eq!(world.waves(), ["?new ?old", "new/gpu0 old/gpu0"]);
    assert_eq!(
        [2, 3].map(|task| world.tasks[task].stress().unwrap().tests.len()),
        [4, 3]
    );
}

#[test]
fn a_busy_card_keeps_its_node_out_unless_it_is_shared() {
    let mut world = World::new(&[("busy", 2)], &[]);
    world.spec.host = true;
    assert_eq!(world.waves(), ["?busy"]);
    world.spec.share_node = true;
    world.unsettled = ["busy".into()].into();
    assert_eq!(world.waves(), ["busy/gpu1"]);
}

#[test]
fn every_two_cards_that_passed_get_a_test_of_their_link() {
    let mut world = World::new(&[("a", 5)], &["a/gpu4"]);
    world.spec.tests.push(TestPlan {
        test: Test::Peer.into(),
        min_rounds: 1,
        first_round: 0,
    });
    let waves = world.waves().join("; ").replace("a/gpu", "");
    assert_eq!(
        waves,
        "?a; 0 1 2 3 4; 0-1 2-3; 0-2 1-3; 0-3 1-2; retest:4; control:0"
    );
}

#[test]
fn with_one_node_at_a_time_the_control_waits_its_turn() {
    let mut world = World::new(&[("a", 1), ("b", 1)], &["a/gpu0"]);
    world.spec.max_parallel = 1;
    assert_eq!(
        world.waves(),
        [
            "?a",
            "a/gpu0",
            "?b",
            "b/gpu0",
            "retest:a/gpu0",
            "control:b/gpu0"
        ]
    );
}

#[test]
fn starts_keep_to_the_stagger_and_to_the_limits_of_racks_and_of_power() {
    let surveys = |limits: &[Limit], starts| {
        let mut world = World::new(&[("a1", 2), ("a2", 2), ("a3", 1), ("b1", 2)], &[]);
        world.spec.limits = limits.into();
        world.starts = starts;
        let waves = world.waves().into_iter().map(|wave| {
            wave.split(' ')
                .filter(|it| it.contains('?'))
                .collect::<String>()
        });
        waves
            .filter(|wave| !wave.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let limit = |label: &str, nodes, watts| Limit {
        label: label.into(),
        nodes,
        watts,
    };
    assert_eq!(surveys(&[], 3), "?a1?a2?a3 ?b1");
    assert_eq!(surveys(&[limit("rack", 1, 0)], 9), "?a1?b1 ?a2 ?a3");
    assert_eq!(surveys(&[limit("rack", 0, 300)], 9), "?a1?a3?b1 ?a2");
    assert_eq!(surveys(&[limit("", 0, 400)], 9), "?a1?a2 ?a3?b1");
    assert_eq!(
        surveys(&[limit("row", 3, 0)], 9),
        "?a1?a2?a3 ?b1",
        "nodes that lack the label count as one row"
    );
}

#[test]
fn a_run_waits_for_power_that_another_is_using_and_for_a_node_that_is_expected_back() {
    let mut world = World::new(&[("a", 2)], &[]);
    let other = Inventory::default();
    let limits = &[Limit {
        watts: 500,
        ..Limit::default()
    }];
    let mut plan = |presence: Presence, watts| {
        let around = Surroundings {
            presence: &|_| presence,
            limits,
            others: &[(&other, watts)],
            starts: 9,
        };
        let plan = next(&world.spec, &world.evidence, &mut world.unsettled, &around);
        (plan.tasks.len(), plan.waiting)
    };
    assert_eq!(plan(Presence::Online, 400), (0, true));
    assert_eq!(
        (plan(Presence::Expected, 0), plan(Presence::Gone, 0)),
        ((0, true), (0, false))
    );
    assert_eq!(plan(Presence::Online, 300), (1, false));
}

#[test]
fn in_any_order_no_device_is_shared_no_limit_passed_and_every_suspect_gets_both_tasks() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bad: Vec<_> = ["a/gpu0", "a/gpu1", "b/gpu0", "c/gpu1", "c/gpu2"]
            .into_iter()
            .filter(|_| random.bool())
            .collect();
        let mut world = World::new(&[("a", 2), ("b", 1), ("c", 3)], &bad);
        let mut running = Vec::new();
        world.spec.max_parallel = random.u32(..4);
        loop {
            running.extend(world.plan());
            let devices: Vec<_> = running
                .iter()
                .flat_map(|task: &Task| &task.devices)
                .collect();
            assert_eq!(
                devices.iter().collect::<BTreeSet<_>>().len(),
                devices.len(),
                "seed {seed}"
            );
            assert!(
                running
                    .iter()
                    .map(|task| &task.node)
                    .collect::<BTreeSet<_>>()
                    .len()
                    <= if world.spec.max_parallel == 0 {
                        3
                    } else {
                        world.spec.max_parallel as usize
                    },
                "seed {seed}"
            );
            if running.is_empty() {
                break;
            }
            world.finish(&running.swap_remove(random.usize(..running.len())));
        }
        assert_eq!(world.tasks.len(), 3 + 6 + 2 * bad.len(), "seed {seed}");
    }
}
