//! The scenarios in which hardware is at fault, or once was.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;

use super::chance::Draw;
use super::faults::{Absence, PlantedFault, Symptom};
use super::job::{Run, State};
use super::simulation::simulate;
use super::time::{DAY, END, Period};
use super::world::World;

const THROUGHOUT: Period = 0..END;
/// The share of its runs that a lemon spoils.
const LEMON_SHARE: Range<f64> = 0.3..0.6;
/// The share of its runs that a node fails, when it fails most.
const MOST_RUNS: Range<f64> = 0.6..0.9;
const CRASHES_A_DAY: Range<f64> = 1.0..2.0;
/// A fault is planted on a node that at least this many users would run on, if there is one.
const FEWEST_USERS: usize = 3;

pub fn lemon_card(world: &mut World, random: &mut Rng) {
    let rehearsal = simulate(world);
    let node = busy_node(world, random, &rehearsal, &THROUGHOUT);
    // A card is as likely to be picked as it is to be used.
    let cards_used: Vec<_> = rehearsal
        .iter()
        .filter(|run| run.allocation.nodes.contains(&node))
        .flat_map(|run| run.allocation.cards.iter().copied())
        .collect();
    world.faults.planted.push(PlantedFault {
        node,
        card: Some(random.one_of(&cards_used)),
        during: THROUGHOUT,
        symptom: Symptom::Fails(random.uniform(LEMON_SHARE)),
    });
}

pub fn lemon_node(world: &mut World, random: &mut Rng) {
    let symptom = Symptom::Fails(random.uniform(LEMON_SHARE));
    plant_on_busy_node(world, random, THROUGHOUT, symptom);
}

pub fn hanging_node(world: &mut World, random: &mut Rng) {
    let symptom = Symptom::Hangs(random.uniform(LEMON_SHARE));
    plant_on_busy_node(world, random, THROUGHOUT, symptom);
}

pub fn new_fault(world: &mut World, random: &mut Rng) {
    const AGE: Period = 5 * DAY..10 * DAY;

    let began = END - random.u64(AGE);
    let symptom = Symptom::Fails(random.uniform(MOST_RUNS));
    plant_on_busy_node(world, random, began..END, symptom);
}

/// The node is always free, so the scheduler sends it ever more jobs.
pub fn black_hole(world: &mut World, random: &mut Rng) {
    const AGE: Period = DAY..2 * DAY;

    let began = END - random.u64(AGE);
    plant_on_busy_node(world, random, began..END, Symptom::KillsAtOnce);
}

pub fn repaired(world: &mut World, random: &mut Rng) {
    const TAKEN_AWAY: Period = 12 * DAY..24 * DAY;
    const REPAIR: Period = 2 * DAY..5 * DAY;

    let taken_away = random.u64(TAKEN_AWAY);
    let symptom = Symptom::Fails(random.uniform(MOST_RUNS));
    let node = plant_on_busy_node(world, random, 0..taken_away, symptom);
    let repair = Absence {
        during: taken_away..taken_away + random.u64(REPAIR),
        state: State::Cancelled,
        fault: None,
    };
    world.faults.add_absence(node, repair);
}

pub fn crashing_node(world: &mut World, random: &mut Rng) {
    let node = busy_node(world, random, &simulate(world), &THROUGHOUT);
    plant_crashes(world, random, node);
}

/// Narrow jobs fill the first nodes, so one of the later half runs mostly wide jobs.
pub fn crashing_under_wide_jobs(world: &mut World, random: &mut Rng) {
    let node = random.usize(world.cluster.nodes / 2..world.cluster.nodes);
    plant_crashes(world, random, node);
}

fn plant_crashes(world: &mut World, random: &mut Rng, node: usize) {
    let faults = &mut world.faults;
    let crashes_a_day = random.uniform(CRASHES_A_DAY);
    faults.add_crashes(random, node, crashes_a_day, Some(faults.planted.len()));
    faults.planted.push(PlantedFault {
        node,
        card: None,
        during: THROUGHOUT,
        symptom: Symptom::Crashes,
    });
}

/// Gives the node that it picked.
fn plant_on_busy_node(
    world: &mut World,
    random: &mut Rng,
    during: Period,
    symptom: Symptom,
) -> usize {
    let node = busy_node(world, random, &simulate(world), &during);
    world.faults.planted.push(PlantedFault {
        node,
        card: None,
        during,
        symptom,
    });
    node
}

/// A sound node that had several users and at least its share of the runs, in a rehearsal of the
/// world without the fault. A fault on an idle node would leave nothing to find.
fn busy_node(world: &World, random: &mut Rng, rehearsal: &[Run], during: &Period) -> usize {
    let nodes = world.cluster.nodes;
    let mut runs = vec![0; nodes];
    let mut users = vec![BTreeSet::new(); nodes];
    for run in rehearsal {
        if during.contains(&run.allocation.start) {
            for &node in &run.allocation.nodes {
                runs[node] += 1;
                users[node].insert(run.user);
            }
        }
    }
    let used_nodes = runs.iter().filter(|&&count| count > 0).count();
    let mean_runs = runs.iter().sum::<usize>() / used_nodes.max(1);
    let planted = &world.faults.planted;
    let sound = (0..nodes).filter(|&node| planted.iter().all(|fault| fault.node != node));
    let busy: Vec<_> = sound
        .clone()
        .filter(|&node| runs[node] >= mean_runs && users[node].len() >= FEWEST_USERS)
        .collect();
    let busiest = sound.max_by_key(|&node| runs[node]);
    random.choice(busy).or(busiest).unwrap_or(0)
}
