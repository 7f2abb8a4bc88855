//! The planner, driven wave by wave through made-up results.

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::*;

use super::*;

struct World {
    spec: BurnInSpec,
    evidence: Evidence,
    bad: Vec<&'static str>,
    tasks: Vec<Task>,
    unsettled: BTreeSet<NodeName>,
    starts: usize,
    /// The id of a task that ends as a failure of the tool.
    tool_fails_once: Option<String>,
}

impl World {
    /// Each node is its name and its number of cards. One whose name starts with `busy` has gpu0 in
    /// use.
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
            unsettled: nodes.iter().map(|&(name, _)| name.into()).collect(),
            starts: usize::MAX,
            tool_fails_once: None,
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
            loaded_elsewhere: &[],
            starts: self.starts,
            elapsed_ms: 0,
        };
        let spec = self.spec.clone().into();
        let plan = next(&spec, &self.evidence, &mut self.unsettled, &around);
        let mut numbers = self.tasks.len()..;
        let mut new_id = || numbers.next().unwrap().to_string().into();
        let tasks: Vec<_> = plan
            .steps
            .into_iter()
            .flat_map(|step| step.into_tasks(&mut new_id))
            .collect();
        for task in &tasks {
            self.tasks.push(task.clone());
            self.evidence.add_task(task.clone());
        }
        tasks
    }

    fn finish(&mut self, task: &Task) {
        self.unsettled.insert(task.node.as_str().into());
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
            None if task.watches_far_end() => Vec::new(),
            None => vec![Fact::Inventory(
                self.evidence.nodes[task.node.as_str()].inventory.clone(),
            )],
        };
        let errors = Miscompares {
            test: Test::March.into(),
            round: 5,
            temperature_c: Some(83),
            total: 1,
            samples: Vec::new(),
        };
        if task.member.is_some() {
            facts.insert(0, Fact::Ready(Ready::default()));
        }
        if self.bad.contains(&task.device()) {
            facts.push(Fact::Miscompares(errors));
        }
        let fails = self.tool_fails_once.take_if(|id| *id == task.id).is_some();
        let kind = if fails {
            Kind::ToolFailed
        } else {
            Kind::Completed
        };
        facts.push(Fact::Ending(Ending::new(kind, "")));
        for fact in facts {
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
            None if task.watches_far_end() => format!("+{}", task.device()),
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

/// Two nodes of two cards with their links to test. Only the agent of `new` has steps.
fn old_and_new_agents() -> World {
    let mut world = World::new(&[("new", 2), ("old", 2)], &[]);
    let new = world.evidence.nodes.get_mut("new").unwrap();
    new.inventory.capabilities = vec![Capability::Steps.into()];
    world.spec.tests.push(tasks::one_round(Test::Peer));
    world
}

#[test]
fn a_link_is_a_step_of_two_members_only_for_an_agent_that_has_steps() {
    let mut world = old_and_new_agents();
    assert_eq!(world.waves()[2..], ["new/gpu0 +new/gpu1 old/gpu0-old/gpu1"]);

    let places: Vec<_> = world.tasks[6..]
        .iter()
        .map(|task| task.member.as_deref().cloned())
        .collect();
    let member = |index, passive| {
        Some(Member {
            step: "6".into(),
            index,
            count: 2,
            passive,
        })
    };
    assert_eq!(places, [member(0, false), member(1, true), None]);
}

#[test]
fn the_retest_of_a_link_goes_on_to_the_round_that_failed() {
    let mut world = World::new(&[("a", 2)], &[]);
    world.spec.tests.push(tasks::one_round(Test::Peer));
    let link = loop {
        let wave = world.plan();
        if wave[0].devices.len() == 2 {
            break wave[0].clone();
        }
        wave.iter().for_each(|task| world.finish(task));
    };
    world.bad = vec!["a/gpu0"];
    world.finish(&link);

    let retest = world.plan().remove(0);
    let plan = retest.stress().unwrap().tests[0];
    assert_eq!((plan.first_round, plan.min_rounds), (0, 6));
}

#[test]
fn a_link_whose_far_end_fails_in_the_tool_is_tried_again_as_a_new_step() {
    let mut world = old_and_new_agents();
    world.tool_fails_once = Some("7".into());
    assert_eq!(world.waves()[3..], ["new/gpu0 +new/gpu1"]);
    assert!(world.tasks[9].stress().unwrap().second_try);
    assert_eq!(world.tasks[10].step(), Some("9"));
}

#[test]
fn the_limits_admit_all_nodes_of_a_step_or_none() {
    let mut world = World::new(&[("a", 1), ("b", 1), ("c", 1)], &[]);
    world.spec.max_parallel = 2;
    let around = Surroundings {
        presence: &|_| Presence::Online,
        limits: &[],
        loaded_elsewhere: &[],
        starts: 0,
        elapsed_ms: 0,
    };
    let [a, b, c] = ["a", "b", "c"].map(|name| &world.evidence.nodes[name]);
    let mut gate = gate::Gate::new(&world.spec, &world.evidence, &around);

    assert!(!gate.admit(&[a, b, c]));
    assert!(
        gate.is_idle() && !gate.is_holding_back(),
        "three never fit, so they are not waited for"
    );
    assert!(gate.admit(&[a]));
    assert!(!gate.admit(&[b, c]));
    assert!(!gate.is_loaded(b) && gate.is_holding_back());
    assert!(gate.admit(&[a, c]), "a has its room already");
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
                .filter(|task| task.contains('?'))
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
            loaded_elsewhere: &[LoadedNode {
                inventory: &other,
                watts,
            }],
            elapsed_ms: 0,
            starts: 9,
        };
        let plan = next(
            &world.spec.clone().into(),
            &world.evidence,
            &mut world.unsettled,
            &around,
        );
        (plan.steps.len(), plan.waiting)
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
