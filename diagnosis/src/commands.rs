//! The shell commands that findings suggest.
//!
//! They are safe to paste: a name is one that the coordinator has checked, or else it is quoted.

use std::fmt;
use std::time::Duration;

use fleet_proto::{BurnInSpec, ReproduceSpec, hostlist, text};
use serde::{Deserialize, Serialize};

/// The value of `--nodes` for these nodes: a hostlist, or `all` if there are none.
pub(crate) fn nodes_argument(nodes: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let hostlist = hostlist::fold(nodes);
    if hostlist.is_empty() {
        return "all".into();
    }
    // A shell would take the brackets for a pattern of file names.
    if hostlist.contains('[') {
        format!("'{hostlist}'")
    } else {
        hostlist
    }
}

/// A thorough burn-in of a hostlist, whose names may come from a user's table.
pub fn standard_burn_in(hostlist: &str) -> String {
    let words = [
        "fleetctl", "burn-in", "--nodes", hostlist, "--suite", "standard",
    ];
    text::suggested_command(&words.map(String::from))
}

/// A burn-in of only these devices or nodes, with the default suite.
pub(crate) fn burn_in_of_devices(ids: &[String]) -> String {
    format!("fleetctl burn-in --only {}", ids.join(","))
}

/// A test of the whole fleet's network.
pub(crate) const NETWORK_TEST: &str = "fleetctl burn-in --nodes all --devices network";
/// With more suspects than this, their names would make a command too long to read.
pub(crate) const MOST_SUSPECTS_NAMED: usize = 8;

/// A test of these ports or nodes, for which the coordinator finds partners.
pub(crate) fn network_test_of(ids: &[String]) -> String {
    if ids.is_empty() || ids.len() > MOST_SUSPECTS_NAMED {
        return NETWORK_TEST.into();
    }
    let only = text::suggested_word(&ids.join(","));
    format!("{NETWORK_TEST} --only {only}")
}

/// The same for nodes, each of which may be given more than once.
pub(crate) fn network_test_of_nodes(nodes: &[impl AsRef<str>]) -> String {
    let mut names: Vec<String> = nodes.iter().map(|node| node.as_ref().into()).collect();
    names.sort_by(|left, right| hostlist::compare(left, right));
    names.dedup();
    network_test_of(&names)
}

/// A test of the network between these nodes alone.
pub(crate) fn network_test_among(nodes: &[impl AsRef<str>]) -> String {
    let nodes = nodes_argument(nodes);
    format!("fleetctl burn-in --nodes {nodes} --devices network")
}

/// A repeat of an earlier run on these devices or nodes, to which sound ones are added as needed.
/// With no ids, it repeats whatever did not pass.
pub(crate) fn retest(run: u64, ids: &[String]) -> String {
    if ids.is_empty() {
        return format!("fleetctl burn-in --retest {run}");
    }
    format!("fleetctl burn-in --retest {run} --only {}", ids.join(","))
}

/// A burn-in of only these devices or nodes with the tests, the time and the seed of `spec`.
/// It needs no stored run, but the suite has to be a built-in one.
pub(crate) fn same_burn_in(spec: &BurnInSpec, ids: &[String]) -> String {
    let mut command = format!("{} --suite {}", burn_in_of_devices(ids), spec.suite);
    if !spec.is_whole_suite() {
        let tests: Vec<_> = spec.tests.iter().map(|plan| plan.test().name()).collect();
        command += &format!(" --tests {}", tests.join(","));
    }
    let duration = duration_argument(spec.duration_ms);
    format!("{command} --duration {duration} --seed {}", spec.seed)
}

/// A time as one word that loses nothing, such as `10m` or `1h30m`.
pub(crate) fn duration_argument(ms: u64) -> String {
    let duration = humantime::format_duration(Duration::from_millis(ms));
    duration.to_string().replace(' ', "")
}

/// The experiment that `spec` describes. If its job is not known, the command ends in `COMMAND`.
pub(crate) fn reproduce(spec: &ReproduceSpec) -> String {
    let mut words = vec!["fleetctl".to_owned(), "reproduce".to_owned()];
    if !["", "all"].contains(&spec.nodes.as_str()) {
        words.extend(["--nodes".to_owned(), spec.nodes.clone()]);
    }
    if !spec.suspects.is_empty() {
        words.extend(["--suspect".to_owned(), spec.suspects.join(",")]);
    }
    if spec.sanitize {
        words.push("--sanitize".to_owned());
    }
    if spec.share_node {
        words.push("--share-node".to_owned());
    }
    if !spec.topology_file.is_empty() {
        words.push(format!("--topology={}", spec.topology_file));
    }
    if spec.min_trial_nodes > 1 {
        words.push(format!("--min-trial-nodes={}", spec.min_trial_nodes));
    }
    let timeout = duration_argument(spec.timeout_ms);
    words.extend(options_with_timeout(spec, &timeout));
    words.push("--".to_owned());
    match &spec.job {
        Some(job) => words.extend_from_slice(&job.command),
        None => words.push("COMMAND".to_owned()),
    }
    text::suggested_command(&words)
}

/// The options without which a job's fault may not show, each after a space.
///
/// They are stored as part of the job's identity in `ClearCriteria::job`, so a change to their
/// order or spelling would leave old findings open for ever.
pub(crate) fn reproduce_options(spec: &ReproduceSpec) -> String {
    let options = options_with_timeout(spec, &format!("{}ms", spec.timeout_ms));
    if options.is_empty() {
        return String::new();
    }
    format!(" {}", text::command_line(&options))
}

/// The words of [`reproduce_options`], with the spec's timeout spelt as `timeout`.
fn options_with_timeout(spec: &ReproduceSpec, timeout: &str) -> Vec<String> {
    let mut options = Vec::new();
    if spec.heat {
        options.push("--heat".to_owned());
    }
    if spec.compare_output {
        options.push("--compare-output".to_owned());
    }
    if spec.hang {
        options.push("--hang".to_owned());
    }
    if spec.gpus > 1 {
        options.push(format!("--gpus={}", spec.gpus));
    }
    if spec.timeout_ms > 0 {
        options.push(format!("--timeout={timeout}"));
    }
    for variable in &spec.vary {
        let values = variable.values.join(",");
        options.push(format!("--vary={}={values}", variable.name));
    }
    if spec.trial_nodes > 1 {
        options.push(format!("--trial-nodes={}", spec.trial_nodes));
    }
    if let Some(slow) = &spec.slow {
        options.push(format!("--slow={}", slow.percent));
        if !slow.metric.is_empty() {
            let kind = if slow.higher_is_faster {
                "rate"
            } else {
                "time"
            };
            options.push(format!("--metric={}", slow.metric));
            options.push(format!("--metric-is={kind}"));
        }
    }
    options
}

/// Advice that is written before it is known which nodes it is for.
///
/// In the catalogue and in users' rules, `--nodes NODE` stands for those nodes. So does `--only
/// NODE` in a test of the whole fleet's network. `Display` leaves both as they are.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct NextStep(String);

impl NextStep {
    const PLACEHOLDER: &str = "--nodes NODE";
    const AMONG_THEMSELVES: &str = "fleetctl burn-in --nodes NODE --devices network";
    const WITH_PARTNERS: &str = "fleetctl burn-in --nodes all --devices network --only NODE";

    /// The advice for these nodes, or for all nodes if none is named.
    pub fn for_nodes(&self, nodes: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let nodes: Vec<_> = nodes.into_iter().collect();
        let mut step = self.0.clone();
        // A node cannot test its network alone.
        if nodes.len() == 1 {
            step = step.replace(Self::AMONG_THEMSELVES, Self::WITH_PARTNERS);
        }
        step = step.replace(Self::WITH_PARTNERS, &network_test_of_nodes(&nodes));
        let flag = format!("--nodes {}", nodes_argument(nodes));
        step.replace(Self::PLACEHOLDER, &flag)
    }

    /// The advice for one node.
    pub fn for_node(&self, node: &str) -> String {
        self.for_nodes([node])
    }
}

impl From<&str> for NextStep {
    fn from(template: &str) -> Self {
        Self(template.into())
    }
}

impl fmt::Display for NextStep {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_readable_in_a_command_and_keeps_its_spelling_in_a_jobs_identity() {
        let spec = ReproduceSpec {
            timeout_ms: 5_400_000,
            ..ReproduceSpec::default()
        };
        assert_eq!(
            reproduce(&spec),
            "fleetctl reproduce --timeout=1h30m -- COMMAND"
        );
        assert_eq!(reproduce_options(&spec), " --timeout=5400000ms");
    }

    #[test]
    fn a_command_keeps_the_flags_that_are_no_part_of_a_jobs_identity() {
        let spec = ReproduceSpec {
            share_node: true,
            topology_file: "/etc/topology.conf".into(),
            ..ReproduceSpec::default()
        };
        assert_eq!(
            reproduce(&spec),
            "fleetctl reproduce --share-node --topology=/etc/topology.conf -- COMMAND"
        );
        assert_eq!(reproduce_options(&spec), "");
    }

    #[test]
    fn a_script_of_several_lines_keeps_them_in_a_command() {
        let script = "cd `dirname $0`\n./train";
        let spec = ReproduceSpec {
            job: Some(fleet_proto::Job {
                command: ["sh", "-c", script].map(String::from).into(),
                ..fleet_proto::Job::default()
            }),
            ..ReproduceSpec::default()
        };
        assert_eq!(
            reproduce(&spec),
            r"fleetctl reproduce -- sh -c $'cd \140dirname $0\140\n./train'"
        );
    }

    #[test]
    fn a_step_names_its_nodes_as_a_shell_needs_them() {
        let step = NextStep::from("Check NODE_RANK. Run `x --nodes NODE`.");
        assert_eq!(step.for_node("n1"), "Check NODE_RANK. Run `x --nodes n1`.");
        assert!(step.for_nodes(["n2", "n1"]).contains("--nodes 'n[1-2]'`"));
        assert!(step.for_nodes([""; 0]).contains("--nodes all`"));
    }

    #[test]
    fn a_test_of_the_network_always_has_partners() {
        let flags = |template: &str, nodes: &[&str]| {
            let command = NextStep::from(template).for_nodes(nodes);
            command
                .replace("fleetctl burn-in ", "")
                .replace(" --devices network", "")
        };
        assert_eq!(
            flags(NextStep::AMONG_THEMSELVES, &["n2", "n1"]),
            "--nodes 'n[1-2]'"
        );
        assert_eq!(
            flags(NextStep::WITH_PARTNERS, &["n2", "n1"]),
            "--nodes all --only n1,n2"
        );
        for template in [NextStep::AMONG_THEMSELVES, NextStep::WITH_PARTNERS] {
            assert_eq!(flags(template, &["n1"]), "--nodes all --only n1");
            assert_eq!(flags(template, &[]), "--nodes all");
            assert_eq!(flags(template, &["a;b"]), "--nodes all --only 'a;b'");
        }
    }
}
