//! What each kind of clue means, as data: the built-in table, and an operator's additions.

use std::collections::BTreeMap;

use fleet_proto::tables::{self, CudaError};
use fleet_proto::{Clue, text};
use serde::{Deserialize, Serialize};

use crate::{Action, Cause, Component};

/// How much a clue decides, the most first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Weight {
    /// It says what went wrong.
    #[default]
    Cause,
    /// A real fault that several causes give. What comes after it is its consequence.
    Symptom,
    /// It explains a crash that follows it, and alone decides nothing.
    Precursor,
    /// A failure that any better clue explains, whichever came first.
    Vague,
    /// What every failure brings with it.
    Aftermath,
    /// No failure.
    Remark,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Meaning {
    pub code: String,
    #[serde(default)]
    pub role: Weight,
    pub cause: Cause,
    pub component: Option<Component>,
    pub action: Action,
    pub summary: String,
    pub next_step: String,
    /// It is logged after the failures that it caused, and still explains them.
    #[serde(default)]
    pub late: bool,
    /// Any other cause in the same logs is the better one.
    #[serde(default)]
    pub yields: bool,
    /// It holds until a reboot, so it can explain a job that failed long after it.
    #[serde(default)]
    pub lasting: bool,
    /// A remark becomes a cause when it is repeated this often.
    pub serious_from: Option<u64>,
}

#[derive(Deserialize)]
struct File {
    finding: Vec<Meaning>,
}

#[derive(Default)]
pub struct Meanings(BTreeMap<String, Meaning>);

/// The Xids of a faulting kernel, which decide nothing alone whatever their usual cause.
pub const KERNEL_FAULT_XIDS: [u32; 3] = [13, 31, 43];
/// Codes that signatures may give, and that are worked out further here.
const INDIRECT: [&str; 4] = ["xid", "cuda-error", "context", "harmless"];

pub fn xid_of(clue: &Clue) -> Option<u32> {
    clue.values
        .get("number")
        .filter(|_| clue.code == "xid")?
        .parse()
        .ok()
}

impl Meanings {
    pub fn built_in() -> &'static Self {
        static ALL: std::sync::LazyLock<Meanings> =
            std::sync::LazyLock::new(|| Meanings::new(Vec::new()).unwrap_or_default());
        &ALL
    }

    pub fn new(own: Vec<Meaning>) -> Result<Self, String> {
        let File { finding } = toml::from_str(include_str!("../../data/log-findings.toml"))
            .map_err(|error| error.to_string())?;
        let mut all: BTreeMap<_, _> = finding
            .into_iter()
            .map(|meaning| (meaning.code.clone(), meaning))
            .collect();
        for meaning in own {
            let code = meaning.code.clone();
            if fleet_proto::ids::check_node_name(&code).is_err()
                || meaning.cause == Cause::None
                || meaning.summary.is_empty()
            {
                return Err(format!(
                    "{:?} needs a code of one plain word, a summary, and a cause other than none",
                    text::shorten(&code, 60)
                ));
            }
            if INDIRECT.contains(&&*code) || all.insert(code.clone(), meaning).is_some() {
                return Err(format!(
                    "the code {code} is taken, and a code never gets a second meaning: choose another"
                ));
            }
        }
        Ok(Self(all))
    }

    pub fn get(&self, code: &str) -> Option<&Meaning> {
        self.0.get(code)
    }

    pub fn all(&self) -> impl Iterator<Item = &Meaning> {
        self.0.values()
    }

    pub fn knows(&self, code: &str) -> bool {
        INDIRECT.contains(&code) || self.0.contains_key(code)
    }

    pub(crate) fn of(&self, clue: &Clue) -> Option<Meaning> {
        let mut meaning = match &*clue.code {
            "context" => return None,
            "xid" => self.of_xid(xid_of(clue)?, clue.values.get("severity"))?,
            "cuda-error" => self.of_cuda_error(
                clue.values
                    .get("name")
                    .and_then(|name| tables::cuda_error(name)),
            )?,
            // A newer agent may know a code that this version does not.
            code => self.get(code).or(self.get("unknown-failure"))?.clone(),
        };
        if meaning
            .serious_from
            .is_some_and(|count| clue.count >= count)
        {
            meaning.role = Weight::Cause;
        }
        Some(meaning)
    }

    fn of_xid(&self, number: u32, severity: Option<&String>) -> Option<Meaning> {
        let fatal = severity.map(|said| !said.to_lowercase().starts_with("non"));
        let xid = tables::xid(number);
        let (cause, action, part) = xid.map_or(("", "", ""), |xid| {
            (&*xid.usual_cause, &*xid.action, &*xid.component)
        });
        let code = match (number, cause) {
            _ if KERNEL_FAULT_XIDS.contains(&number) => "gpu-fault",
            (79, _) => "card-lost",
            (64, _) => "row-remap-failed",
            (63, _) => "memory-repair-pending",
            (48 | 94 | 95 | 140 | 171 | 172, _) => "ecc-uncorrected",
            (54, _) => "card-power-missing",
            (154, _) => "card-needs-reset",
            // Blackwell's link errors say whether they are fatal. One that ended a job's channels was.
            (144..=150, _) if fatal == Some(true) => "nvlink-failed",
            (144..=150, _) if fatal == Some(false) => "xid-notice",
            (_, "info") => "xid-notice",
            (_, "hardware") if action == "none" => "xid-notice",
            (_, "hardware") if part == "nvlink" => "nvlink-failed",
            (_, "hardware") => "xid-hardware",
            (_, "environment") => "xid-setup",
            (_, "consequence") => "channel-cleanup",
            _ => "xid-unexplained",
        };
        let mut meaning = self.get(code)?.clone();
        meaning.summary += &format!(
            " Xid {number}: {}.",
            xid.map_or("not in NVIDIA's catalogue", |xid| &xid.name)
        );
        meaning.lasting |=
            action == "reboot" || (action == "reset-gpu" && ["gsp", "firmware"].contains(&part));
        meaning.late = false;
        if code == "xid-hardware" {
            meaning.component = [("memory", Component::Memory), ("pcie", Component::Pcie)]
                .iter()
                .find(|it| it.0 == part)
                .map(|it| it.1)
                .or(meaning.component);
        }
        Some(meaning)
    }

    fn of_cuda_error(&self, error: Option<&CudaError>) -> Option<Meaning> {
        let Some(error) = error else {
            return self.get("library-call-failed").cloned();
        };
        let name = error.name.to_lowercase().replace('_', "");
        let is = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let library = !error.api.starts_with("runtime") && error.api != "driver";
        let code = match &*error.usual_cause {
            _ if is(&["errorassert"]) => "device-assertion",
            _ if is(&["nccltimeout"]) => "collective-timeout",
            _ if is(&["launchtimeout"]) => "watchdog-timeout",
            _ if is(&[
                "illegal",
                "misalignedaddress",
                "addressspace",
                "launchfail",
                "invalidpc",
                "hardwarestack",
                "contained",
            ]) && !is(&["illegalstate"]) =>
            {
                "gpu-fault"
            }
            _ if is(&["unloading", "deinitialized", "ncclremote", "notready"])
                && !is(&["systemnotready"]) =>
            {
                "peer-went-away"
            }
            // These follow an earlier fault or a full card as often as they mean what they say.
            _ if library && is(&["allocfailed", "notinitialized", "ncclsystem"]) => {
                "library-call-failed"
            }
            _ if is(&["invalidptx"]) => "library-call-failed",
            "hardware" if is(&["nvlink"]) => "nvlink-failed",
            "hardware" => "ecc-uncorrected",
            "capacity" if is(&["hostallocation"]) => "host-out-of-memory",
            "capacity" if is(&["allocation", "outofmemory"]) => "gpu-out-of-memory",
            "capacity" => "cuda-limit",
            "environment"
                if is(&[
                    "nokernelimage",
                    "nobinary",
                    "invaliddevicefunction",
                    "archmismatch",
                ]) =>
            {
                "toolkit-older-than-card"
            }
            "environment" if is(&["insufficientdriver", "unsupportedptx", "newerdriver"]) => {
                "driver-older-than-toolkit"
            }
            "environment" if is(&["nodevice"]) => "no-gpu-visible",
            "environment" if is(&["systemnotready"]) => "fabric-manager-down",
            "environment" => "cuda-setup",
            "code" if is(&["invalidconfiguration", "outofresources", "toolarge"]) => "bad-launch",
            "code" => "cuda-misuse",
            _ => "library-call-failed",
        };
        let mut meaning = self.get(code)?.clone();
        meaning.summary += &format!(" The error is {}.", error.name);
        Some(meaning)
    }
}
