//! A checked all-reduce.

use fleet_proto::ending::Kind;
use fleet_proto::{AllReduce, AllReduceResult, Ending, Gpu};

use crate::Rendezvous;

pub(crate) fn run(
    _work: &AllReduce,
    _gpus: &[Gpu],
    _seed: u64,
    _agent: &dyn Rendezvous,
) -> Result<AllReduceResult, Ending> {
    Err(Ending::new(Kind::ToolFailed, "not built yet"))
}
