//! What runs on the wire: checked flows between two ports, over TCP or RDMA, and a checked
//! all-reduce through NCCL.
//!
//! Everything here runs inside a worker process, which may be killed at any time. It reports what
//! it saw, and leaves to `diagnosis` whose fault that is. The crate is internal to fleetctl.

mod nccl;
mod pattern;
mod secret;
mod site_setting;
mod tcp;
mod verbs;

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Ending, Flow, Gpu, Task, traffic};
use stress_kernels::Supervisor;

/// How a worker finds the other members of its step.
pub trait Rendezvous: Supervisor {
    /// Says where this member can be reached, in at most 512 characters. It waits until every
    /// member has done so, and gives what each said, by index.
    fn meet(&self, address: String) -> Vec<String>;
}

/// One end of a flow, with all that it needs to run.
struct FlowEnd<'a> {
    flow: &'a Flow,
    /// 0 for the end that sends first, and 1 for the other.
    index: usize,
    /// Both ends have the same.
    seed: u64,
    /// The card whose memory it may use.
    gpu: Option<&'a Gpu>,
    agent: &'a dyn Rendezvous,
}

/// Runs a task of traffic, reports its result to `agent`, and says how it ended.
///
/// A flow that found no partner, or wrong data, has still completed. Any other ending means that
/// this node could not do its part.
pub fn run(task: &Task, agent: &dyn Rendezvous) -> Ending {
    match result_of(task, agent) {
        Ok(result) => {
            agent.observe(result);
            Ending::new(Kind::Completed, "")
        }
        Err(ending) => ending,
    }
}

fn result_of(task: &Task, agent: &dyn Rendezvous) -> Result<Fact, Ending> {
    let unknown = || Ending::new(Kind::ToolFailed, "this agent does not know the task");
    let work = task.traffic().ok_or_else(unknown)?;
    match work.kind.as_ref().ok_or_else(unknown)? {
        traffic::Kind::Flow(flow) => {
            let end = FlowEnd {
                flow,
                index: task.member_index(),
                seed: task.seed,
                gpu: work.gpus.first(),
                agent,
            };
            let result = if flow.link().is_rdma() {
                verbs::run(&end)?
            } else {
                tcp::run(&end)?
            };
            Ok(Fact::FlowResult(Box::new(result)))
        }
        traffic::Kind::AllReduce(all_reduce) => {
            let result = nccl::run(all_reduce, &work.gpus, task.seed, agent)?;
            Ok(Fact::AllReduceResult(result))
        }
    }
}
