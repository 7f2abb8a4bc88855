//! The all-reduces of made-up fleets, wave by wave.

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::*;

use super::*;
use crate::planner::{Presence, Surroundings};

/// A node's name says what it does. `wrong`, `slow`, `bare` (it has no NCCL) and `hot` act within
/// the node, and `cut` across nodes. `badport` has a port that did not pass, and `other` other cards.
struct World {
    spec: BurnInSpec,
    evidence: Evidence,
    tasks_issued: usize,
}

impl World {
    fn new(nodes: &str) -> Self {
        let inventory = |node: String| {
            let gpu = |index| Gpu {
                index,
                model: node.starts_with("other").to_string(),
                ..Gpu::default()
            };
            Inventory {
                gpus: (0..2).map(gpu).collect(),
                host: Some(Host::default()),
                node,
                ..Inventory::default()
            }
        };
        let network = NetworkSpec {
            nccl: true,
            ..NetworkSpec::default()
        };
        let names = hostlist::expand(nodes).unwrap();
        Self {
            spec: BurnInSpec {
                network: Some(network),
                ..BurnInSpec::default()
            },
            evidence: Evidence::new(names.into_iter().map(inventory)),
            tasks_issued: 0,
        }
    }

    fn gpus(&mut self, node: &str) -> &mut Vec<Gpu> {
        &mut self.evidence.nodes.get_mut(node).unwrap().inventory.gpus
    }

    fn plan(&mut self) -> Vec<Task> {
        let around = Surroundings {
            presence: &|_| Presence::Online,
            limits: &[],
            loaded_elsewhere: &[],
            starts: usize::MAX,
            elapsed_ms: 0,
        };
        let mut gate = Gate::new(&self.spec, &self.evidence, &around);
        let steps = next(
            &self.spec,
            &self.evidence,
            &|node| !node.is_working(),
            &|node| node.name() != "badport",
            &mut gate,
        );
        let mut new_id = || {
            self.tasks_issued += 1;
            self.tasks_issued.to_string().into()
        };
        let steps = steps.into_iter();
        let tasks: Vec<_> = steps
            .flat_map(|step| step.into_tasks(&mut new_id))
            .collect();
        for task in &tasks {
            self.evidence.add_task(task.clone());
        }
        tasks
    }

    fn finish(&mut self, task: &Task) {
        let mut result = AllReduceResult {
            bytes: 1000,
            rounds: 1,
            ns: 10,
            checked: 1,
            planted: 1,
            planted_caught: 1,
            ..AllReduceResult::default()
        };
        let mut kind = Kind::Completed;
        match task.node.as_str() {
            "wrong" => result.wrong = 1,
            "slow" => result.ns = 20,
            "hot" => kind = Kind::TooHot,
            "cut" if task.member.is_some() => result.error = Some(6),
            "bare" => {
                result.checked = 0;
                result.unavailable = "no library".into();
            }
            _ => {}
        }
        for fact in [
            Fact::AllReduceResult(result),
            Fact::Ending(Ending::new(kind, "")),
        ] {
            let observation = Observation {
                task: task.id.clone(),
                fact: Some(fact),
                ..Observation::default()
            };
            self.evidence.observe(&task.node, &observation).unwrap();
        }
    }

    /// Runs to the end, and gives the hostlists of each wave's all-reduces. A retest has a mark.
    fn waves(&mut self) -> Vec<String> {
        let mut waves = Vec::new();
        loop {
            let tasks = self.plan();
            if tasks.is_empty() {
                return waves;
            }
            assert!(self.plan().is_empty(), "a wave waits for the one before");
            let describe = |work: &AllReduce| {
                let mark = if work.is_retest { "!" } else { "" };
                format!("{}{mark}", hostlist::fold(&work.nodes))
            };
            let works = tasks.iter().filter_map(Task::all_reduce);
            let firsts: Vec<_> = works.filter(|work| work.first_rank == 0).collect();
            let lists: Vec<_> = firsts.into_iter().map(describe).collect();
            waves.push(lists.join(" "));
            for task in &tasks {
                self.finish(task);
            }
        }
    }
}

#[test]
fn only_like_nodes_that_passed_and_have_sound_ports_form_a_group() {
    let mut world = World::new("n[1-3],other[1-2],badport,bare,hot,slow,wrong");
    let within = "badport bare hot n1 n2 n3 other1 other2 slow wrong";
    assert_eq!(world.waves(), [within, "slow! wrong!", "n[1-3] other[1-2]"]);
}

#[test]
fn a_group_that_fails_is_repeated_once() {
    assert_eq!(World::new("cut,n").waves(), ["cut n", "cut,n", "cut,n!"]);
}

#[test]
fn groups_are_of_neighbours_and_even_in_size() {
    assert_eq!(World::new("n[1-16]").waves()[1], "n[1-16]");
    assert_eq!(World::new("n[1-17]").waves()[1], "n[1-9] n[10-17]");
    assert_eq!(World::new("n1").waves(), ["n1"]);
}

#[test]
fn no_group_is_larger_than_the_limits_allow() {
    let mut world = World::new("n[1-5]");
    world.spec.max_parallel = 3;
    assert_eq!(world.waves(), ["n1 n2 n3", "n4 n5", "n[1-3]", "n[4-5]"]);
    let mut world = World::new("n[1-2]");
    world.spec.max_parallel = 1;
    assert_eq!(world.waves(), ["n1", "n2"]);
}

#[test]
fn a_capped_rate_keeps_nccl_off_the_network() {
    let mut world = World::new("n[1-2]");
    world.spec.network.as_mut().unwrap().max_mbit_per_s = 100;
    assert_eq!(world.waves(), ["n1 n2"]);
}

#[test]
fn members_number_their_ranks_in_turn_and_hold_their_cards() {
    let mut world = World::new("n[1-3]");
    for task in world.plan() {
        world.finish(&task);
    }
    let tasks = world.plan();
    let works = tasks.iter().filter_map(Task::all_reduce);
    let ranks: Vec<_> = works.map(|work| (work.first_rank, work.ranks)).collect();
    assert_eq!(ranks, [(0, 6), (2, 6), (4, 6)]);
    assert_eq!(tasks[2].devices, ["n3/gpu0", "n3/gpu1"]);
    assert_eq!(tasks[2].member_index(), 2);
}

#[test]
fn a_card_takes_part_only_if_it_is_free_chosen_and_not_in_doubt() {
    let mut world = World::new("busy,mig,none,only");
    world.gpus("busy")[0].obstacle = Some(Ending::new(Kind::Busy, ""));
    world.gpus("mig")[0].obstacle = Some(Ending::new(Kind::Setup, ""));
    world.gpus("none").clear();
    world.spec.only = ["busy", "mig", "none", "only/gpu0"]
        .map(String::from)
        .into();
    let devices: Vec<_> = world.plan().into_iter().map(|task| task.devices).collect();
    assert_eq!(devices, [["mig/gpu1"], ["only/gpu0"]]);

    // Where cards are tested, they must have passed.
    let mut world = World::new("n1");
    world.spec.gpus = true;
    assert!(world.plan().is_empty());
}
