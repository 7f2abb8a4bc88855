//! Starts temporary agents, which last as long as one command: through ssh, or through srun in a
//! Slurm allocation. The agents themselves are `fleetctl temporary-agent`.

mod allocation;
mod job_record;
mod launch;
mod node_record;
mod processes;
mod run_spec;
mod slurm;
mod slurm_network;
mod ssh;

pub use self::allocation::{Allocation, leaves_of_allocation};
pub use self::job_record::{Card, JobRecord};
pub use self::launch::Launcher;
pub use self::node_record::whole_cards_of_node;
pub use self::processes::TemporaryAgents;
pub use self::run_spec::run_spec;
pub use self::ssh::GREETING;
