//! Every finding code. A code never gets a second meaning. `docs/findings.md` is made from this.

use crate::{Action, Cause, Component, Confidence, Exhibit, Finding};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Code {
    pub id: &'static str,
    pub cause: Cause,
    component: Option<Component>,
    pub action: Action,
}

macro_rules! codes {
    ($($(#[doc = $meaning:literal])* $name:ident = $id:literal, $cause:ident, $($component:ident)?, $action:ident;)*) => {
        $(pub const $name: Code = Code {
            id: $id,
            cause: Cause::$cause,
            component: [$(Some(Component::$component),)? None][0],
            action: Action::$action,
        };)*
        /// Each with its meaning.
        pub const ALL: &[(Code, &str)] = &[$(($name, concat!($($meaning),*))),*];
    };
}

codes! {
    /// One bit at one address reads the same wrong value, in two processes.
    MEMORY_STUCK_BIT = "memory-stuck-bit", Hardware, Memory, Replace;
    /// One address returns what was written to another.
    MEMORY_ADDRESS_ALIAS = "memory-address-alias", Hardware, Memory, Replace;
    /// The same bit is wrong at more than four addresses.
    MEMORY_DATA_LINE = "memory-data-line", Hardware, Memory, Replace;
    /// Memory returns wrong data again and again, in none of those patterns.
    MEMORY_ERRORS = "memory-errors", Hardware, Memory, Replace;
    /// The same SMs or host cores, at most a quarter of them, compute wrongly while the rest agree.
    COMPUTE_BAD_UNIT = "compute-bad-unit", Hardware, Compute, Replace;
    /// Wrong results recur beside a clean control, and keep to no SM or core.
    WRONG_RESULTS = "wrong-results", Hardware, Device, Replace;
    /// A wrong value was seen, and the retest was clean or did not finish. Do not return a card on this alone.
    ERROR_NOT_CONFIRMED = "error-not-confirmed", Hardware, Device, Retest;
    /// Kernels hang twice, while a control finishes them. Replace the card if it recurs after a reboot.
    DEVICE_HANGS = "device-hangs", Hardware, Device, Reboot;
    /// Kernels end in a CUDA error twice, while a control runs them. Replace the card if it recurs after a reboot.
    DEVICE_CRASHES = "device-crashes", Hardware, Device, Reboot;
    /// The driver says that the card has fallen off the bus.
    DEVICE_LOST = "device-lost", Hardware, Device, Reseat;
    /// The card reached its own thermal limit, and the guard stopped the load. A jammed fan still reads normal.
    OVERHEATS = "overheats", Hardware, Cooling, FixCooling;
    /// Heat throttled the card for a lasting part of its test. A card that sits at its own temperature target, above
    /// half its top clock, gets only a note.
    SLOWED_BY_HEAT = "slowed-by-heat", Hardware, Cooling, FixCooling;
    /// Most cards of one node overheat or are throttled by heat. The finding names the node: its fans, or its air.
    NODE_TOO_HOT = "node-too-hot", Hardware, Cooling, FixCooling;
    /// Most cards of several nodes overheat or are throttled by heat, in the whole run or under one label, such as a
    /// rack. That is their air or their coolant, and none of them is blamed.
    ROOM_TOO_HOT = "room-too-hot", Environment, Cooling, FixCooling;
    /// The hardware slowed itself for a lasting part of the test, and named neither heat nor the power brake.
    HARDWARE_SLOWDOWN = "hardware-slowdown", Hardware, Power, CheckPower;
    /// Every SM of one card gives the same wrong answer, while its node's other cards and its like with the same
    /// driver are right.
    WRONG_UNLIKE_PEERS = "wrong-unlike-peers", Hardware, Compute, Diagnose;
    /// Every card of one node hangs or crashes, while a card of another node is clean. The finding names the node.
    NODE_FAILS_EVERY_CARD = "node-fails-every-card", Hardware, , Reboot;
    /// One bit is right when it is read at once, and wrong after a wait.
    MEMORY_WEAK_CELL = "memory-weak-cell", Hardware, Memory, Replace;
    /// Many addresses return the data of another, most of them the same power of two away.
    MEMORY_ADDRESS_LINE = "memory-address-line", Hardware, Memory, Replace;
    /// A row remap has failed, 60 pages are retired, SRAM errors are past their threshold, or the driver calls the memory unrepairable. Each meets NVIDIA's criterion for replacement.
    MEMORY_BEYOND_REPAIR = "memory-beyond-repair", Hardware, Memory, Replace;
    /// The card waits for a reset to retire bad memory or a bad TPC. That alone is no ground for replacement.
    MEMORY_REPAIR_DUE = "memory-repair-due", Hardware, Memory, ResetGpu;
    /// The count of uncorrectable errors rose during the test, on a card or in the host's EDAC.
    ECC_FAILED = "ecc-failed", Hardware, Memory, ResetGpu;
    /// The count of corrected errors rose faster than the suite allows. NVIDIA takes no card back for that alone.
    ECC_RISING = "ecc-rising", Hardware, Memory, Diagnose;
    /// Copies with the host arrive damaged, in two processes, while the card's own test of that memory is clean.
    PCIE_DAMAGES_COPIES = "pcie-damages-copies", Hardware, Pcie, Reseat;
    /// Under load the card has fewer lanes than the port above it, and either fewer than others of its model or a quarter at most.
    PCIE_NARROW = "pcie-narrow", Hardware, Pcie, Reseat;
    /// The link replayed more often than its generation and lanes allow, or than the suite does.
    PCIE_REPLAYS = "pcie-replays", Hardware, Pcie, Reseat;
    /// Some words are damaged in copies between two cards. Both are named.
    LINK_DAMAGES_COPIES = "link-damages-copies", Hardware, Interconnect, Reseat;
    /// The NVLinks replayed, recovered or counted other errors more than once an hour, or had over 100 CRC errors a second.
    NVLINK_ERRORS = "nvlink-errors", Hardware, Interconnect, ResetGpu;
    /// The card has fewer NVLinks up than its like. With none at all, a card that takes a bridge is excused.
    NVLINK_DOWN = "nvlink-down", Hardware, Interconnect, ResetGpu;
    /// A port is missing, down or slower than on most like nodes, or it lost its link or counted too many errors during the test.
    INFINIBAND_PORT = "infiniband-port", Hardware, Network, Reseat;
    /// A card is on the PCI bus, and the driver could not start it or has lost it. It has no index, so the node is
    /// named.
    CARD_MISSING = "card-missing", Hardware, Device, Reseat;
    /// Tests fail twice with all of a node's cards loaded, and pass on a card alone. The node is named, and no card
    /// fails.
    CARDS_FAIL_TOGETHER = "cards-fail-together", Hardware, Power, CheckPower;
    /// The chassis or its supply put the power brake on a card under load.
    POWER_BRAKED = "power-braked", Hardware, Power, CheckPower;
    /// The node restarted under load. The finding gives the cards and the watts at that moment.
    NODE_WENT_DOWN = "node-went-down", Hardware, Power, CheckPower;
    /// The card's results are right, and it is slower than its fastest group of peers by more than the suite's threshold, or far below a rating that they reach.
    STRAGGLER = "straggler", Hardware, Device, Diagnose;
    /// The card is within its limits, and hotter than its peers by the suite's threshold.
    HOTTER_THAN_PEERS = "hotter-than-peers", Hardware, Cooling, FixCooling;
    /// A link or a speed is below the figure that the suite states.
    BELOW_SPEC = "below-spec", Hardware, Device, Diagnose;
    /// Every card of a model is far below its rating, in memory speed, lanes or NVLinks. That is a setting, the way that
    /// they are built in, or fleetctl's own kernels, and no reason to replace any.
    BELOW_RATING = "below-rating", Environment, , FixSetup;
    /// Cards that share a node, a label, a driver or a VBIOS, or most cards of the run, are slow or short of lanes or
    /// NVLinks alike, while their like are not.
    HELD_BACK_TOGETHER = "held-back-together", Environment, , FixSetup;
    /// The cards have not joined their NVSwitch fabric, or it is misconfigured or degraded.
    FABRIC_UNHEALTHY = "fabric-unhealthy", Environment, Interconnect, FixSetup;
    /// A count, a version or a setting is not what the suite states, or what most nodes have.
    DIFFERS_FROM_SPEC = "differs-from-spec", Environment, , FixSetup;
    /// Copies between cards arrive wholly wrong, as they do through an IOMMU or ACS.
    PEER_COPIES_BLOCKED = "peer-copies-blocked", Environment, Pcie, FixSetup;
    /// Every SM or core gives the same wrong answer. That is the driver's compiler, or fleetctl.
    WRONG_ON_EVERY_UNIT = "wrong-on-every-unit", Environment, Driver, FixSetup;
    /// Every device with one model and driver fails and none passes: in the same way, with no local pattern, or
    /// four or more of them at places that wander.
    SAME_FAILURE_EVERYWHERE = "same-failure-everywhere", Environment, Driver, FixSetup;
    /// Cards are on the PCI bus, and the driver is missing, not loaded, or half upgraded.
    DRIVER_UNUSABLE = "driver-unusable", Environment, Driver, FixSetup;
    /// Something else in the set-up, such as MIG, a missing `libcuda`, or Fabric Manager. The finding gives the
    /// remedy.
    SETUP_PREVENTS_TEST = "setup-prevents-test", Environment, , FixSetup;
    /// The selection holds no device, as with `--devices gpu` on nodes that have none.
    NOTHING_TO_TEST = "nothing-to-test", Environment, , FixSetup;
    /// A hang or a crash that did not recur, or a failure that had no clean control with the same driver.
    FAILURE_UNEXPLAINED = "failure-unexplained", Undetermined, , Retest;
    /// The driver asks for a reset or a reboot before the card is used. Software can bring that about too.
    RECOVERY_NEEDED = "recovery-needed", Undetermined, , ResetGpu;
    /// The PCI bus shows more NVIDIA cards than the driver lists, and nothing says whether they are broken or kept
    /// from the agent.
    CARD_UNSEEN = "card-unseen", Undetermined, , Retest;
    /// Someone else is using the card or its node, or needed the host's memory.
    BUSY = "busy", Undetermined, , Retest;
    /// The node is offline, never joined, restarted, or went silent during its test.
    NODE_UNREACHABLE = "node-unreachable", Undetermined, , Retest;
    /// The node fell silent under load, while others stayed in touch. It may have hung or lost power, or lost its own
    /// link. If it restarts, its next run says under what load it went down.
    NODE_WENT_SILENT = "node-went-silent", Undetermined, , Diagnose;
    /// Several nodes fell silent at once, which points at their network or their power feed, and at none of them.
    NODES_CUT_OFF = "nodes-cut-off", Environment, Network, FixSetup;
    /// The run was cancelled before the device's tests were done.
    CANCELLED = "cancelled", Undetermined, , Retest;
    /// No burn-in has tested the device. Only the fleet's state has this.
    NEVER_TESTED = "never-tested", Undetermined, , Retest;
    /// The run is still going.
    NOT_FINISHED = "not-finished", Undetermined, , Retest;
    /// NVML gave no temperature, or the card reached 89 C and states no limit, so the load was not safe.
    NO_TEMPERATURE = "no-temperature", Undetermined, , Retest;
    /// Less than 99% of the card's free memory could be taken.
    MEMORY_NOT_COVERED = "memory-not-covered", Undetermined, , Retest;
    /// The worker died, ran past its deadline, or missed the error planted to prove its check, twice.
    TOOL_FAILED = "tool-failed", Undetermined, , Retest;
    /// Jobs fail on this card far more than on others, whatever else those have in common with it.
    FAILURES_FOLLOW_CARD = "failures-follow-card", Hardware, Device, Diagnose;
    /// Jobs fail on this card when it is hot, and not otherwise.
    FAILS_WHEN_HOT = "fails-when-hot", Hardware, Cooling, FixCooling;
    /// Jobs fail on the cards of this node, or on cards of it that always ran together.
    FAILURES_FOLLOW_NODE = "failures-follow-node", Hardware, , Diagnose;
    /// A burn-in, an experiment or an Xid found a fault on this card, and no burn-in has passed since.
    FAULT_ON_RECORD = "fault-on-record", Hardware, Device, Retest;
    /// One job fails on any card, or on every card of one sort, or with one input.
    FAILURES_FOLLOW_JOB = "failures-follow-job", Code, , FixCode;
    /// The failures say that memory ran out.
    JOB_OUT_OF_MEMORY = "job-out-of-memory", Capacity, , UseLessMemory;
    /// Failures follow a driver, a rack or another label, or a program's own exceptions follow a node.
    FAILURES_FOLLOW_SETUP = "failures-follow-setup", Environment, , FixSetup;
    /// The failures are of set-up: a missing library or file, or a build for other cards.
    JOB_CANNOT_RUN = "job-cannot-run", Environment, , FixSetup;
    /// A card or node explains the failures, and so does something that is no hardware.
    FACTORS_CONFOUNDED = "factors-confounded", Undetermined, , Retest;
    /// The job fails, and there was no other card or node to compare with.
    NO_CONTROL = "no-control", Undetermined, , Retest;
    /// No trial failed.
    NOT_REPRODUCED = "not-reproduced", Undetermined, , Retest;
    /// There are too few runs, or too alike, to show what the failures follow.
    TOO_FEW_RUNS = "too-few-runs", Undetermined, , Retest;
    /// The job's output varies, and no answer is shared by enough cards to be the right one.
    OUTPUTS_DIFFER = "outputs-differ", Undetermined, , Retest;
}

/// These come of a comparison, so a card tested alone would pass.
pub const NEED_PEERS: [Code; 7] = [
    HELD_BACK_TOGETHER,
    WRONG_UNLIKE_PEERS,
    STRAGGLER,
    HOTTER_THAN_PEERS,
    PCIE_NARROW,
    NVLINK_DOWN,
    INFINIBAND_PORT,
];

impl Code {
    /// A finding that names no culprit yet.
    pub fn finding(
        self,
        confidence: Confidence,
        summary: impl Into<String>,
        next_step: impl Into<String>,
    ) -> Finding {
        Finding {
            code: self.id.into(),
            cause: self.cause,
            component: self.component,
            confidence,
            follows: Vec::new(),
            confounded_with: Vec::new(),
            devices: Vec::new(),
            nodes: Vec::new(),
            jobs: Vec::new(),
            summary: summary.into(),
            evidence: Vec::new(),
            action: self.action,
            next_step: next_step.into(),
            replay: None,
            open: None,
        }
    }
}

impl Finding {
    /// The nodes that it names, or whose cards it does.
    pub fn places(&self) -> impl Iterator<Item = &str> {
        let cards = self
            .devices
            .iter()
            .filter_map(|id| Some(id.split_once('/')?.0));
        cards.chain(self.nodes.iter().map(String::as_str))
    }

    pub(crate) fn on_device(self, id: &str) -> Self {
        Self {
            devices: vec![id.into()],
            follows: vec!["device".into()],
            ..self
        }
    }

    /// A fleet can give more lines than anyone reads, so the rest are counted.
    pub(crate) fn citing(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        const MOST: usize = 20;
        let mut lines = lines.into_iter();
        self.evidence
            .extend(lines.by_ref().take(MOST).map(|text| Exhibit {
                text,
                ..Exhibit::default()
            }));
        self.evidence.extend(
            Some(lines.count())
                .filter(|&more| more > 0)
                .map(|more| Exhibit {
                    text: format!("and {more} more"),
                    ..Exhibit::default()
                }),
        );
        self
    }
}
