//! The codes and values of a [`Clue`] that both its writers and its readers have to know.

use crate::clue::Basis;
use crate::{Clue, Milestone};

impl Clue {
    /// The code of a line that is no failure, but gives a fact such as a card's address.
    pub const CONTEXT: &str = "context";
    /// The code of a signature that silences a line. No clue has it.
    pub const HARMLESS: &str = "harmless";
    /// The code of an Xid, whose number is the value [`Self::NUMBER`].
    pub const XID: &str = "xid";
    /// The code of an error from the table of CUDA errors, whose name is the value [`Self::NAME`].
    pub const CUDA_ERROR: &str = "cuda-error";
    /// How the code of a signature for a milestone starts. No clue has such a code.
    pub const MILESTONE: &str = "run:";

    /// The code with which an agent says that a port keeps losing its link.
    pub const PORT_FLAPPING: &str = "port-flapping";
    /// The code with which an agent says that a port has lost its link, and not got it back.
    pub const PORT_STAYED_DOWN: &str = "port-stayed-down";
    /// The code with which an agent says that a port's adapter has left the PCI bus.
    pub const PORT_VANISHED: &str = "port-vanished";
    /// The code of a fault that `burn-in --before-job` has confirmed on a card.
    pub const FAILED_BEFORE_JOB: &str = "failed-before-job";

    /// The key in `values` of the name of the port that such a clue is about.
    pub const PORT: &str = "port";
    /// The key in `values` of the PCI address of that port's adapter.
    pub const ADAPTER: &str = "adapter";
    /// The key in `values` of an Xid's number.
    pub const NUMBER: &str = "number";
    /// The key in `values` of a CUDA error's name.
    pub const NAME: &str = "name";
    /// The key in `values` of how many lines an agent has dropped, in the fact that says so.
    pub const DROPPED: &str = "dropped";

    /// Whether it only gives a fact, and is no failure.
    pub fn is_context(&self) -> bool {
        self.code == Self::CONTEXT
    }

    /// The name of the port, if it is an agent's word that the port flaps, is down or is gone.
    pub fn watched_port(&self) -> Option<&str> {
        let codes = [
            Self::PORT_FLAPPING,
            Self::PORT_STAYED_DOWN,
            Self::PORT_VANISHED,
        ];
        let name = self.values.get(Self::PORT)?;
        codes.contains(&self.code.as_str()).then_some(name)
    }

    /// Its number, if it is an Xid.
    pub fn xid(&self) -> Option<u32> {
        if self.code != Self::XID {
            return None;
        }
        self.values.get(Self::NUMBER)?.parse().ok()
    }

    /// Whether it stands for lines that only have a word such as "error" in common. Its text is then
    /// that of the last of them.
    pub fn quotes_last_repeat(&self) -> bool {
        self.basis() == Basis::Mention && !self.raised
    }

    /// The program that its exception ended, if nothing caught that.
    pub fn ended_script(&self) -> Option<&str> {
        let script = self.traceback.as_ref()?.script.as_str();
        (!script.is_empty()).then_some(script)
    }
}

impl Milestone {
    /// Whether it is the scheduler's word on a whole job, and not a line of one of its processes.
    pub fn is_by_scheduler(&self) -> bool {
        !self.job.is_empty()
    }
}
