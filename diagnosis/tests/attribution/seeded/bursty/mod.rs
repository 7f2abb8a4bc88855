//! Six weeks of a seeded cluster's accounting, in which failures come in bursts.
//!
//! The runs in [`super::tables`] are independent. These are not: users debug, retry and submit
//! arrays, and the scheduler sends them back to the same nodes. A [`Scenario`] adds one story to
//! that traffic, and a [`Truth`] says what an analysis should conclude from it.

mod chance;
mod faults;
mod hardware_stories;
mod job;
mod placement;
mod scenario;
mod simulation;
mod sound_stories;
mod table;
mod time;
mod truth;
mod workload;
mod world;

use fastrand::Rng;

use self::job::Run;
pub use self::scenario::Scenario;
pub use self::table::Columns;
pub use self::time::iso_time;
pub use self::truth::{Culprit, Truth};
use self::world::World;

/// The runs of one cluster, and what was wrong with it.
pub struct History {
    pub truth: Truth,
    runs: Vec<Run>,
    /// The name of each job, by its number.
    job_names: Vec<String>,
    /// The first node of the debug partition, if the table has a column of partitions.
    debug_partition_from: Option<usize>,
}

impl History {
    /// Simulates a cluster. The same scenario and seed always give the same history.
    pub fn new(scenario: Scenario, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut world = World::new(&mut random, scenario.has_very_wide_jobs());
        scenario.stage(&mut world, &mut random);
        let runs = simulation::simulate(&world);
        Self {
            truth: Truth::new(&world, &runs),
            runs,
            job_names: world.job_names,
            debug_partition_from: world.names_partitions.then_some(world.shared_nodes),
        }
    }

    /// The table as CSV. Its rows are in the order of their starts, unless they were shuffled.
    pub fn csv(&self, columns: Columns) -> String {
        table::write(self, columns)
    }

    /// Puts the rows in a random order.
    pub fn shuffle(&mut self, seed: u64) {
        Rng::with_seed(seed).shuffle(&mut self.runs);
    }
}
