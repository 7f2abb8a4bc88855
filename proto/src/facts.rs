//! Small conveniences on the generated types.

use crate::{
    BurnInSpec, Ending, Gpu, Inventory, Job, ReproduceSpec, Run, RunSpec, Stress, Tally, Task,
    Test, Trial,
};
use crate::{ending, ids, run, run_spec, task};

/// NVML's throttle reason for a slowdown that the hardware forces because of heat.
pub const THERMAL_SLOWDOWN: u64 = 0x40;
/// The driver holds the clocks down, to keep the core or the memory at its operating maximum.
pub const THERMAL_CAP: u64 = 0x20;
/// The hardware halves the clocks or worse. It comes with the flag for heat or the brake, or by
/// itself.
pub const HARDWARE_SLOWDOWN: u64 = 0x8;
/// The power supply has told the card to slow down.
pub const POWER_BRAKE: u64 = 0x80;
/// The clocks are low because there is nothing to do.
pub const IDLE: u64 = 0x1;

impl Tally {
    /// Adds the other's counts to these.
    pub fn add(&mut self, other: &Self) {
        for (total, more) in [
            (&mut self.rounds, other.rounds),
            (&mut self.failed_rounds, other.failed_rounds),
            (&mut self.checked, other.checked),
            (&mut self.wrong, other.wrong),
            (&mut self.planted, other.planted),
            (&mut self.planted_caught, other.planted_caught),
            (&mut self.bytes_moved, other.bytes_moved),
            (&mut self.flops, other.flops),
            (&mut self.busy_ns, other.busy_ns),
            (&mut self.launches, other.launches),
        ] {
            *total = total.saturating_add(more);
        }
    }
}

impl crate::Thresholds {
    /// Those of every suite that states none.
    pub const USUAL: Self = Self {
        slower_percent: 12,
        hotter_c: 0,
        corrected_errors: 100,
        pcie_replays: 100,
        hold_ms: 0,
        corrected_errors_by_rate: true,
        pcie_replays_by_rate: true,
    };
}

impl crate::Health {
    /// These values, and those of `other` for the fields that are absent here.
    pub fn or(self, mut other: Self) -> Self {
        use prost::Message;
        // Merging replaces just the fields that are present, whatever fields there come to be.
        other.merge(&*self.encode_to_vec()).map_or(self, |()| other)
    }
}

impl crate::Role {
    /// As `--role` takes it, such as `operator`.
    pub fn name(self) -> String {
        self.as_str_name()
            .trim_start_matches("ROLE_")
            .to_lowercase()
    }
}

impl std::fmt::Display for crate::Grant {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = if self.name.is_empty() {
            "of any name"
        } else {
            &self.name
        };
        write!(
            out,
            "{} {name}{}",
            self.role().name(),
            if self.jobs { ", with jobs" } else { "" }
        )
    }
}

impl std::fmt::Display for crate::Limit {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut bounds = Vec::new();
        if self.nodes > 0 {
            bounds.push(crate::text::count(self.nodes, "node"));
        }
        if self.watts > 0 {
            bounds.push(format!("{} kW", self.watts as f64 / 1000.0));
        }
        let bounds = bounds.join(" and ");
        if self.label.is_empty() {
            write!(out, "{bounds} in all")
        } else {
            write!(out, "{bounds} for each {}", self.label)
        }
    }
}

impl crate::Load {
    /// What became of the node under this load: "went down when the third card joined, at 780 W".
    pub fn account(&self) -> String {
        const JOINING_MS: u64 = 10_000;
        let ordinals = [
            "first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth",
        ];
        let ordinal = ordinals
            .get(self.cards.wrapping_sub(1) as usize)
            .map_or(format!("{}th", self.cards), |&word| word.into());
        match self.unix_ms.saturating_sub(self.last_joined_unix_ms) {
            ..JOINING_MS => format!(
                "went down when the {ordinal} card joined, at {} W",
                self.watts
            ),
            ms => format!(
                "went down after {} with {} loaded, at {} W",
                crate::text::duration(ms),
                crate::text::count(self.cards, "card"),
                self.watts
            ),
        }
    }
}

impl Ending {
    /// An ending of that kind, with a sentence that says what happened.
    pub fn new(kind: ending::Kind, detail: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            detail: detail.into(),
            ..Self::default()
        }
    }

    /// Whether the task ended because its node dropped out.
    pub fn is_of_lost_node(&self) -> bool {
        use ending::Kind::{Silent, Unreachable, WentDown};
        matches!(self.kind(), WentDown | Unreachable | Silent)
    }

    /// Adds the way out.
    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: remedy.into(),
            ..self
        }
    }
}

impl Stress {
    /// The cards that it loads: none for the host, and both ends for a link.
    pub fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.gpu.iter().chain(self.peer.as_deref())
    }
}

impl Task {
    /// Its work, if it loads a device.
    pub fn stress(&self) -> Option<&Stress> {
        match &self.work {
            Some(task::Work::Stress(stress)) => Some(stress),
            _ => None,
        }
    }

    /// Its work, if it runs a user's job.
    pub fn trial(&self) -> Option<&Trial> {
        match &self.work {
            Some(task::Work::Trial(trial)) => Some(trial),
            _ => None,
        }
    }

    /// Whether it only holds and guards the second card of a link.
    pub fn watches_far_end(&self) -> bool {
        matches!(self.work, Some(task::Work::WatchFarEnd(_)))
    }

    /// Whether it only takes an inventory.
    pub fn is_survey(&self) -> bool {
        matches!(self.work, Some(task::Work::Survey(_)))
    }

    /// The id of its step, unless it is the only task of that.
    pub fn step(&self) -> Option<&str> {
        self.member.as_ref().map(|member| member.step.as_str())
    }

    /// The first device that it holds, or nothing for a survey.
    pub fn device(&self) -> &str {
        self.devices.first().map_or("", String::as_str)
    }
}

impl Job {
    /// The program, and for an interpreter or a launcher its script too.
    pub fn name(&self) -> String {
        const LAUNCHERS: [&str; 7] = [
            "python",
            "torchrun",
            "deepspeed",
            "accelerate",
            "mpirun",
            "srun",
            "julia",
        ];
        let file_name = |word: &String| word.rsplit('/').next().unwrap_or("").to_owned();
        let Some((program, arguments)) = self.command.split_first() else {
            return String::new();
        };
        let mut name = file_name(program);

        let is_launcher = LAUNCHERS.iter().any(|launcher| name.starts_with(launcher));
        let is_shell = name == "sh" || name == "bash";
        let by_suffix = arguments
            .iter()
            .find(|word| word.ends_with(".py") || word.ends_with(".sh"));
        let first_operand = arguments.iter().find(|word| !word.starts_with('-'));
        if let Some(script) = by_suffix.or(first_operand)
            && (is_launcher || is_shell)
        {
            name = format!("{name} {}", file_name(script));
        }
        crate::text::shorten(&name, 80)
    }

    /// Whether its program is only a client, whose work is done by processes that are not its
    /// children.
    pub fn runs_elsewhere(&self) -> bool {
        const CLIENTS: [&str; 6] = ["srun", "sbatch", "ssh", "docker", "podman", "kubectl"];
        let program = self.command.first().map(std::path::Path::new);
        let name = program.and_then(std::path::Path::file_name);
        name.is_some_and(|name| CLIENTS.iter().any(|&client| name == client))
    }
}

impl crate::JobEnd {
    /// The status that a shell would give: 127 if the job did not start, and 128 more than a
    /// signal.
    pub fn shell_status(&self) -> i32 {
        let not_started = (!self.not_started.is_empty()).then_some(127);
        not_started
            .or(self.exit_status)
            .or(self.signal.map(|signal| 128 + signal))
            .unwrap_or(1)
    }
}

fn lower_case(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().map(|byte| byte.to_ascii_lowercase())
}

impl crate::Miscompare {
    /// The bits in which the value is wrong.
    pub fn flipped_bits(&self) -> u64 {
        self.expected ^ self.got
    }

    /// Whether it is a wrong word of the device's memory, whose offset and values can be believed.
    pub fn is_bad_cell(&self) -> bool {
        self.site() == crate::miscompare::Site::Memory && !self.is_garbled
    }
}

impl crate::ReproduceSpec {
    /// Whether its job runs on several nodes at once.
    pub fn is_wide(&self) -> bool {
        self.trial_nodes > 1
    }

    /// Whether `--slow` judges its trials by how long they take, and not by a `--metric`.
    pub fn compares_wall_times(&self) -> bool {
        self.slow
            .as_ref()
            .is_some_and(|slow| slow.metric.is_empty())
    }

    /// Whether only an agent with `Capability::WideTrials` can run its trials.
    pub fn needs_wide_trials(&self) -> bool {
        let has_metric = |slow: &crate::Slowness| !slow.metric.is_empty();
        self.is_wide() || self.slow.as_ref().is_some_and(has_metric)
    }
}

impl crate::Slowness {
    /// How much longer than its like a slow trial takes, unless the user says otherwise.
    pub const USUAL_PERCENT: u32 = 20;

    /// What `--slow` means by itself.
    pub fn by_wall_time() -> Self {
        Self {
            percent: Self::USUAL_PERCENT,
            ..Self::default()
        }
    }
}

impl RunSpec {
    /// Puts a burn-in's `only` in the order that [`BurnInSpec::takes`] searches it in.
    pub fn sort(&mut self) {
        if let Some(run_spec::Kind::BurnIn(spec)) = &mut self.kind {
            spec.only.sort_by(|left, right| {
                lower_case(left)
                    .cmp(lower_case(right))
                    .then(left.cmp(right))
            });
            spec.only.dedup();
        }
    }

    /// The spec of the burn-in, if it is one.
    pub fn burn_in(&self) -> Option<&BurnInSpec> {
        match &self.kind {
            Some(run_spec::Kind::BurnIn(spec)) => Some(spec),
            _ => None,
        }
    }

    /// The spec of the experiment, if it is one.
    pub fn reproduce(&self) -> Option<&ReproduceSpec> {
        match &self.kind {
            Some(run_spec::Kind::Reproduce(spec)) => Some(spec),
            _ => None,
        }
    }
}

impl BurnInSpec {
    /// Whether `only`, which [`RunSpec::sort`] has put in order, admits a device.
    pub fn takes(&self, id: &str, uuid: &str) -> bool {
        let alike = |name: &str| {
            let from = self
                .only
                .partition_point(|listed| lower_case(listed).lt(lower_case(name)));
            let to = self
                .only
                .partition_point(|listed| lower_case(listed).le(lower_case(name)));
            self.only.get(from..to).unwrap_or_default()
        };
        self.only.is_empty()
            || !alike(uuid).is_empty()
            || [id, ids::node_of(id)]
                .into_iter()
                .any(|name| alike(name).iter().any(|listed| listed == name))
    }

    /// The names of the tests that it runs, with the network's transports last.
    pub fn test_names(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        if self.gpus || self.host || self.network.is_none() {
            names.extend(self.tests.iter().map(|plan| plan.test().name()));
        }
        names.extend(self.network.iter().flat_map(crate::NetworkSpec::transports));
        names
    }

    /// The suite's thresholds, or the usual ones.
    pub fn thresholds_or_usual(&self) -> crate::Thresholds {
        self.thresholds.unwrap_or(crate::Thresholds::USUAL)
    }

    /// Whether it has every basic test of the quick suite, as every stored run of that suite has.
    pub fn is_whole_suite(&self) -> bool {
        Test::all()
            .filter(|&test| test.is_in_every_suite())
            .all(|test| self.tests.iter().any(|plan| plan.test() == test))
    }
}

impl From<BurnInSpec> for RunSpec {
    fn from(spec: BurnInSpec) -> Self {
        Self {
            kind: Some(run_spec::Kind::BurnIn(spec)),
            ..Self::default()
        }
    }
}

impl Run {
    /// The spec of the burn-in, if it is one.
    pub fn burn_in(&self) -> Option<&BurnInSpec> {
        self.spec.as_ref().and_then(RunSpec::burn_in)
    }

    /// The spec of the experiment, if it is one.
    pub fn reproduce(&self) -> Option<&ReproduceSpec> {
        self.spec.as_ref().and_then(RunSpec::reproduce)
    }

    /// Whether it has finished, or its cancelling has.
    pub fn is_over(&self) -> bool {
        matches!(self.state(), run::State::Finished | run::State::Cancelled)
    }
}

impl run::State {
    /// As lists of runs show it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Running => "running",
            Self::Cancelling => "cancelling",
            Self::Finished => "finished",
            Self::Cancelled => "cancelled",
        }
    }
}

impl Inventory {
    /// Whether the node's agent is new enough to have that capability.
    pub fn can(&self, capability: crate::Capability) -> bool {
        self.capabilities.contains(&capability.into())
    }

    /// The id of its card with that index.
    pub fn gpu_id(&self, index: u32) -> String {
        ids::gpu(&self.node, index)
    }

    /// A card of this node as an outcome holds it, or with `None` the node alone.
    pub fn outcome_card(&self, gpu: Option<&crate::Gpu>) -> crate::outcome::Card {
        // A label may not pose as one of an outcome's own columns.
        let mut factors = self.labels.clone();
        factors.retain(|key, _| !["job", "node", "device", "uuid"].contains(&key.as_str()));
        factors.insert("driver".into(), self.driver_version().into());
        let mut card = crate::outcome::Card {
            node: self.node.clone(),
            factors,
            ..Default::default()
        };
        if let Some(gpu) = gpu {
            card.device = self.gpu_id(gpu.index);
            card.uuid = gpu.uuid.clone();
            card.factors.insert("arch".into(), gpu.arch.clone());
            card.factors
                .insert("memory_mib".into(), gpu.memory_mib.to_string());
            card.factors.insert("model".into(), gpu.model.clone());
        }
        card
    }

    /// Whether `name` is this card's id or UUID, or its node's name.
    pub fn is_called(&self, gpu: &crate::Gpu, name: &str) -> bool {
        name == self.node || name == self.gpu_id(gpu.index) || name.eq_ignore_ascii_case(&gpu.uuid)
    }

    /// Whether it lists more cards than any node may have.
    pub fn has_too_many_cards(&self) -> bool {
        self.gpus.len().max(self.pci_cards.len()) > ids::MAX_CARDS
    }

    /// The version of NVIDIA's driver, or nothing if there is none.
    pub fn driver_version(&self) -> &str {
        self.driver.as_ref().map_or("", |driver| &driver.version)
    }

    /// The driver, if it is of no use.
    pub fn driver_problem(&self) -> Option<&crate::Driver> {
        self.driver
            .as_ref()
            .filter(|driver| !driver.problem.is_empty())
    }

    /// Whether its driver is the simulator's.
    pub fn simulated(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| driver.simulated)
    }

    /// The first card that someone else is using.
    pub fn busy_card(&self) -> Option<&crate::Gpu> {
        self.gpus.iter().find(|gpu| {
            gpu.obstacle
                .as_ref()
                .is_some_and(|why| why.kind() == ending::Kind::Busy)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_is_searched_by_id_node_and_uuid_of_any_case() {
        let only = ["n3", "gpu-AB", "N2/gpu0", "n1/gpu1", "Zed"]
            .map(String::from)
            .into();
        let mut spec = RunSpec::from(BurnInSpec {
            only,
            ..BurnInSpec::default()
        });
        spec.sort();
        let takes = |(id, uuid)| spec.burn_in().unwrap().takes(id, uuid);
        assert!(
            [
                ("n3/host", ""),
                ("n9/gpu0", "GPU-ab"),
                ("n1/gpu1", "x"),
                ("Zed/gpu0", "x")
            ]
            .into_iter()
            .all(takes)
        );
        assert!(
            ![("n2/gpu0", "x"), ("n1/gpu0", "GPU-a"), ("n1/host", "")]
                .into_iter()
                .any(takes)
        );
    }
}
