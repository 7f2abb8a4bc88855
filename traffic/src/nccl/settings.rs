//! The few of NCCL's settings that the test chooses. All others are left as the site has them, so
//! that the test takes the paths that jobs take.

use super::library::set_variable;
use crate::site_setting;

/// Prepares the worker's environment for an all-reduce on that many nodes.
pub(super) fn apply(nodes: usize) {
    // An address that was meant for a job would send the ranks to a host outside the run.
    set_variable("NCCL_COMM_ID", None);
    // Each call is taken to have done its work when it returns.
    set_variable("NCCL_COMM_BLOCKING", Some("1"));
    // This service would take the fixed port at which a job's own NCCL is asked for its state.
    prefer("NCCL_RAS_ENABLE", "0");
    if nodes == 2 {
        // On two nodes, the tree's bus bandwidth is more than the network carries.
        prefer("NCCL_ALGO", "Ring");
    }
}

/// Sets a variable unless the site has. The environment would override NCCL's files.
fn prefer(name: &str, value: &str) {
    if site_setting::of(name).is_none() {
        set_variable(name, Some(value));
    }
}
