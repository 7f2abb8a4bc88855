//! The faults that are tried over soft RoCE, and what the report has to say of each.

use anyhow::{Result, bail, ensure};
use fleet_diagnosis::{Cause, Code, DeviceKind, FlowOutcome, Report, Verdict};

use super::cable::Fault;

const PORTS: [&str; 2] = ["n1/rxe0", "n2/rxe0"];

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub name: &'static str,
    pub cable: Fault,
    /// The queueing discipline of the second guest's port.
    pub queue: &'static str,
    /// What each guest's agent is started through: a function of `init`, or nothing.
    pub agents: [&'static str; 2],
    /// More flags for the burn-in.
    pub flags: &'static str,
    expected: Expected,
}

#[derive(Clone, Copy)]
enum Expected {
    /// Both ports pass, and a line of what was not tested has this text.
    Pass(&'static str),
    /// Every flow has this outcome, and the only finding has this code.
    Finding(FlowOutcome, Code),
    /// The second node cannot run a flow, and the finding's next step has this text.
    Setup(&'static str),
}

const SOUND: Case = Case {
    name: "sound",
    cable: Fault::None,
    queue: "pfifo",
    agents: ["", ""],
    // An emulated machine keeps to this rate even on a busy host.
    flags: "--max-rate 5mbit --duration 20s",
    expected: Expected::Pass("RDMA from GPU memory"),
};

pub(super) const CASES: [Case; 11] = [
    SOUND,
    Case {
        name: "unprivileged",
        agents: ["", "with_little_locked_memory unlimited"],
        ..SOUND
    },
    Case {
        name: "simulated-gpu",
        agents: ["with_simulated_gpu"; 2],
        expected: Expected::Pass("nvidia-peermem"),
        ..SOUND
    },
    Case {
        name: "loss",
        queue: "netem loss 2%",
        flags: "--max-rate 20mbit --duration 100s",
        expected: Expected::Finding(FlowOutcome::Lossy, Code::NetworkPathFaulty),
        ..SOUND
    },
    Case {
        name: "corruption",
        cable: Fault::Corrupts,
        expected: Expected::Finding(FlowOutcome::WrongData, Code::NetworkPathFaulty),
        ..SOUND
    },
    Case {
        name: "cut",
        cable: Fault::Cut,
        expected: Expected::Finding(FlowOutcome::NoAnswer, Code::NetworkPathUnexplained),
        ..SOUND
    },
    Case {
        name: "cut-midway",
        cable: Fault::CutAfter(100),
        expected: Expected::Finding(FlowOutcome::NoAnswer, Code::NetworkPathUnexplained),
        ..SOUND
    },
    Case {
        name: "firewall",
        cable: Fault::Firewall,
        expected: Expected::Finding(FlowOutcome::Blocked, Code::NetworkBlocked),
        ..SOUND
    },
    Case {
        name: "mtu",
        cable: Fault::SmallMtu,
        expected: Expected::Finding(FlowOutcome::OnlySmallPackets, Code::NetworkMtu),
        ..SOUND
    },
    Case {
        name: "memlock",
        agents: ["", "with_little_locked_memory 64"],
        expected: Expected::Setup("ulimit -l"),
        ..SOUND
    },
    Case {
        name: "no-library",
        agents: ["", "without_libibverbs"],
        expected: Expected::Setup("Install libibverbs"),
        ..SOUND
    },
];

impl Case {
    /// Says what is wrong with the report, if anything is.
    pub(super) fn check(&self, report: &Report) -> Result<()> {
        let ports = report.devices.iter();
        let ports = ports.filter(|device| device.kind == DeviceKind::Port);
        let (ids, verdicts): (Vec<_>, Vec<_>) = ports.map(|port| (&port.id, port.verdict)).unzip();
        ensure!(ids == PORTS, "the ports are {ids:?}");
        let wrong_verdicts = format!("the verdicts are {verdicts:?}");

        match self.expected {
            Expected::Pass(not_tested) => {
                ensure!(report.cause == Cause::None, "there are findings");
                ensure!(verdicts == [Verdict::Pass; 2], wrong_verdicts);
                all_flows_are(FlowOutcome::Clean, report)?;
                data_was_checked(report)?;
                let mut lines = report.not_tested.iter();
                let is_said = lines.any(|line| line.contains(not_tested));
                ensure!(is_said, "not tested: {:?}", report.not_tested);
            }
            Expected::Finding(outcome, code) => {
                all_flows_are(outcome, report)?;
                ensure!(!verdicts.contains(&Verdict::Pass), wrong_verdicts);
                let codes: Vec<_> = report.findings.iter().map(|found| &found.code).collect();
                ensure!(codes == [code.id()], "the findings are {codes:?}");
            }
            Expected::Setup(remedy) => {
                ensure!(verdicts == [Verdict::Untested; 2], wrong_verdicts);
                let Some(finding) = report.findings.first() else {
                    bail!("there is no finding");
                };
                ensure!(report.cause == Cause::Environment, "the cause is wrong");
                let next_step = &finding.next_step;
                ensure!(next_step.contains(remedy), "the next step is: {next_step}");
            }
        }
        Ok(())
    }
}

fn all_flows_are(outcome: FlowOutcome, report: &Report) -> Result<()> {
    let flows = report.network.iter().flat_map(|network| &network.flows);
    let outcomes: Vec<_> = flows.map(|flow| flow.outcome).collect();
    let are_alike = !outcomes.is_empty() && outcomes.iter().all(|&found| found == outcome);
    ensure!(are_alike, "the flows are {outcomes:?}");
    Ok(())
}

fn data_was_checked(report: &Report) -> Result<()> {
    for port in &report.devices {
        let is_proven = port.tests.iter().any(|test| {
            let has_caught_all = test.planted > 0 && test.planted_caught == test.planted;
            test.name == "rdma" && test.checked > 0 && test.wrong == 0 && has_caught_all
        });
        let is_port = port.kind == DeviceKind::Port;
        ensure!(is_proven || !is_port, "{} checked no data", port.id);
    }
    Ok(())
}
