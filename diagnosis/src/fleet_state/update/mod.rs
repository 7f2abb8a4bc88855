//! Turns a run that has ended, or a fault that an agent has seen, into updates of the fleet's
//! state.

mod burn_in;
mod network;
mod record;
mod run_findings;
mod trials;

use std::sync::Arc;

use fleet_proto::card_event::Kind;
use fleet_proto::digest::{hex, sha256};
use fleet_proto::{BurnInSpec, CardEvent, Inventory, Run, Test};

use self::run_findings::RunFindings;
use super::criteria::ClearCriteria;
use super::fault::Fault;
use super::ports::PortRecord;
use super::records::Record;
use super::time::Time;
use super::traffic::TrafficCriteria;
use super::{StateKey, rows};
use crate::{
    Code, Confidence, Device, Evidence, Finding, Measurements, Open, Report, Speeds, Tested,
    Verdict, commands, timestamp,
};

/// A finding's id is this much of a digest, in hexadecimal.
const ID_BYTES: usize = 6;

/// What one run, or one line of a kernel's log, says of one device, node or leaf switch.
pub struct StateUpdate {
    pub(super) key: StateKey,
    /// The device's id, or the node's name.
    pub(super) place: String,
    /// With `None` it only adds faults, and clears none.
    pub(super) verdict: Option<Verdict>,
    /// What the test was like.
    pub(super) criteria: ClearCriteria,
    pub(super) faults: Vec<Fault>,
    /// Set if a burn-in tested the device itself.
    pub(super) tested: Option<Tested>,
    /// What a burn-in gave the device, whatever came of it.
    pub(super) record: Option<Box<Record>>,
    /// The version of the driver under which it did that to a card.
    pub(super) driver: Option<String>,
    /// The boot of the node in which it did that to a card or a host.
    pub(super) boot_id: Option<String>,
    /// What it measured on a card.
    pub(super) speeds: Option<Box<Speeds>>,
    pub(super) measured: Option<Box<Measurements>>,
    /// The description of a device that has faults.
    pub(super) card: Option<Box<Device>>,
    /// The description of a port.
    pub(super) port: Option<Box<PortRecord>>,
    /// The ports that a port's node has, which show whether it had another name before.
    pub(super) listing: Option<Arc<Inventory>>,
    /// When its run began. It matters only beside a `verdict`.
    pub(super) began: Time,
}

impl StateUpdate {
    fn new(
        key: StateKey,
        place: &str,
        verdict: Option<Verdict>,
        criteria: ClearCriteria,
        faults: Vec<Fault>,
    ) -> Self {
        Self {
            key,
            place: place.into(),
            verdict,
            criteria,
            faults,
            tested: None,
            record: None,
            driver: None,
            boot_id: None,
            speeds: None,
            measured: None,
            card: None,
            port: None,
            listing: None,
            began: Time::default(),
        }
    }

    /// Whether it would leave nothing in a state that has nothing yet.
    pub(super) fn leaves_nothing(&self) -> bool {
        self.faults.is_empty() && self.tested.is_none() && self.record.is_none()
    }

    fn of_node(
        name: &str,
        verdict: Option<Verdict>,
        criteria: ClearCriteria,
        faults: Vec<Fault>,
    ) -> Self {
        Self::new(StateKey::of_node(name), name, verdict, criteria, faults)
    }

    fn of_device(
        device: &Device,
        verdict: Option<Verdict>,
        criteria: ClearCriteria,
        faults: Vec<Fault>,
    ) -> Self {
        let key = StateKey::of_device(device);
        Self {
            card: (!faults.is_empty()).then(|| Box::new(without_results(device))),
            ..Self::new(key, &device.id, verdict, criteria, faults)
        }
    }
}

fn without_results(device: &Device) -> Device {
    Device {
        tests: Vec::new(),
        errors: Vec::new(),
        coverage: None,
        telemetry: None,
        health: None,
        speeds: None,
        control_for: Vec::new(),
        ..device.clone()
    }
}

/// Opens a finding. `seed` tells it from the others of the same time and run.
pub(super) fn open(seed: &str, unix_ms: u64, run: Option<u64>, retest: String) -> Open {
    let digest = sha256(format!("{unix_ms} {run:?} {seed}").as_bytes());
    Open {
        id: hex(&digest[..ID_BYTES]),
        since: timestamp(unix_ms),
        run,
        retest: Some(retest),
        acknowledgement: None,
    }
}

fn ended_ms(run: &Run) -> u64 {
    run.ended_unix_ms.unwrap_or(run.started_unix_ms)
}

/// A burn-in as its devices remember it, before each has added its own tests.
fn tested_in(run: &Run, spec: &BurnInSpec) -> Tested {
    Tested {
        run: run.id,
        time: timestamp(ended_ms(run)),
        suite: spec.suite.clone(),
        every_test: spec.is_whole_suite(),
        budget_seconds: Some(spec.duration_ms as f64 / 1000.0),
        test_count: None,
        tests: Vec::new(),
    }
}

/// What a run that has ended says of each device and node. `report` is the judgement of that run.
///
/// Of a burn-in's `evidence` only the inventories are read, so its attempts may have been dropped.
pub fn updates_of_run(run: &Run, evidence: &Evidence, report: &Report) -> Vec<StateUpdate> {
    let findings = RunFindings::new(run, report);
    let mut updates = Vec::new();
    if let Some(spec) = run.burn_in() {
        if !spec.is_network_only() {
            updates = burn_in::updates(run, spec, evidence, report, &findings);
        }
        if spec.network.is_some() {
            updates.extend(network::updates(run, spec, evidence, report, &findings));
        }
    } else if let Some(spec) = run.reproduce() {
        updates = trials::updates(spec, evidence, report, &findings);
    }
    for update in &mut updates {
        update.began = Time::from_unix_ms(run.started_unix_ms);
    }
    updates
}

/// What a fault that a node's driver has logged, or that its agent has seen, says of its device.
///
/// No test has confirmed it, so the device is only suspect. Any other event gives `None`.
pub fn update_of_fault(inventory: &Inventory, event: &CardEvent) -> Option<StateUpdate> {
    match event.kind() {
        Kind::Fault => update_of_xid(inventory, event),
        Kind::Link => update_of_lost_link(inventory, event),
        _ => None,
    }
}

/// Any passing test of the port's cable clears it.
fn update_of_lost_link(inventory: &Inventory, event: &CardEvent) -> Option<StateUpdate> {
    let id = &event.device;
    let seed = format!("{id} {}", event.code);
    let retest = commands::network_test_of(std::slice::from_ref(id));
    let finding = Code::from_id(&event.code)?
        .logged_finding(Confidence::Likely, &inventory.node)?
        .on_device(id)
        .citing([event.text.clone()]);
    let fault = Fault {
        finding: Finding {
            open: Some(open(&seed, event.unix_ms, None, retest)),
            ..finding
        },
        verdict: Verdict::Suspect,
        needs: ClearCriteria::of_traffic(TrafficCriteria::default()),
        logged: Some(Time::from_unix_ms(event.unix_ms)),
    };
    let key = StateKey::Device(id.as_str().into());
    Some(StateUpdate {
        port: Some(PortRecord::of_listed(event.port.as_ref()?)),
        listing: Some(Arc::new(inventory.clone())),
        ..StateUpdate::new(key, id, None, ClearCriteria::default(), vec![fault])
    })
}

fn update_of_xid(inventory: &Inventory, event: &CardEvent) -> Option<StateUpdate> {
    let code = Code::from_id(&event.code)?;
    let devices = rows::devices_of(inventory);
    let card = devices.iter().find(|device| device.id == event.device)?;

    let seed = format!("{} {}", event.uuid, event.code);
    let retest = commands::burn_in_of_devices(std::slice::from_ref(&card.id));
    let finding = code
        .logged_finding(Confidence::Confirmed, &card.node)?
        .on_device(&card.id)
        .citing([event.text.clone()]);
    // The log does not say which test would show the fault, so it takes all the tests of one card
    // that every built-in suite and every agent has.
    let is_needed = |test: &Test| test.is_in_every_suite() && !test.needs_two_cards();
    let fault = Fault {
        finding: Finding {
            open: Some(open(&seed, event.unix_ms, None, retest)),
            ..finding
        },
        verdict: Verdict::Suspect,
        needs: ClearCriteria {
            tests: Test::all().filter(is_needed).collect(),
            ..ClearCriteria::default()
        },
        logged: Some(Time::from_unix_ms(event.unix_ms)),
    };
    let no_test = ClearCriteria::default();
    Some(StateUpdate::of_device(card, None, no_test, vec![fault]))
}
