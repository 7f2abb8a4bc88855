//! The test of the traffic between nodes: which ports to pair next, and what their flows show.
//!
//! A flow says only that something between two ports is wrong. So a port is blamed when it is bad
//! with several partners that are clean with others, and a leaf when its ports are clean with each
//! other and bad with every other leaf's.
//!
//! `layout` sorts the ports into rails and leaves. `flow` and `norms` say how each flow went, and
//! `standing` and `across` what that shows of each port and each leaf. From those, `pairing` plans
//! the next round, and `conclusion` names the faults.

mod across;
mod conclusion;
mod flow;
mod layout;
mod norms;
mod pairing;
mod pairs_across;
mod rails;
mod standing;
mod summary;
mod trouble;

use fleet_proto::Thresholds;

pub use self::conclusion::Conclusion;
pub(crate) use self::flow::Memory;
pub use self::flow::{FlowEnd, FlowRecord};
pub(crate) use self::layout::LEAF_LABELS;
pub use self::layout::{Layout, Port, PortIndex};
use self::norms::Norms;
pub use self::pairing::{MOST_ROUNDS, Pairing};
pub(crate) use self::rails::Misfit;
use self::standing::Standing;
pub use self::trouble::Symptom;
use crate::FlowOutcome;

/// A flow's place in the list of a test's flows.
pub type FlowIndex = usize;

/// The flows of one run so far, and what they show.
pub struct NetworkTest<'a> {
    pub(crate) layout: &'a Layout,
    /// In the order of their rounds.
    pub(crate) flows: &'a [FlowRecord],
    norms: Norms,
    /// How each flow went, held to what two sound ports do that have their path to themselves.
    pub(crate) outcomes: Vec<FlowOutcome>,
    /// What is known of each port.
    pub(crate) standings: Vec<Standing>,
    thresholds: Thresholds,
}

impl<'a> NetworkTest<'a> {
    /// Weighs the flows, which have to be in the order of their rounds.
    pub fn new(layout: &'a Layout, flows: &'a [FlowRecord], thresholds: Thresholds) -> Self {
        let norms = Norms::new(layout, flows, thresholds);
        let outcomes: Vec<_> = flows.iter().map(|flow| norms.grade(layout, flow)).collect();
        let standings = standing::of_every_port(layout, flows, &outcomes);
        Self {
            layout,
            flows,
            norms,
            outcomes,
            standings,
            thresholds,
        }
    }
}
