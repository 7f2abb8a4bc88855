//! A checked flow.

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, FlowResult};

use crate::FlowEnd;

pub(crate) fn run(_end: &FlowEnd<'_>) -> Result<FlowResult, Ending> {
    Err(Ending::new(Kind::ToolFailed, "not built yet"))
}
