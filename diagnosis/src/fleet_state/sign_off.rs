//! Whether each device has passed at least a required suite, and how long ago.

use fleet_proto::{BurnInSpec, Inventory, Test};

use super::records::Record;
use super::rows::{Presence, Row};
use super::terms::Terms;
use super::time::Time;
use super::{DeviceState, FleetState, StateKey};
use crate::{Device, DeviceKind, Tested};

/// What a sign-off asks of every device. The default asks for nothing.
#[derive(Clone, Debug, Default)]
pub struct Requirement {
    /// The least that a pass must have been. Without it, any pass will do.
    pub suite: Option<BurnInSpec>,
    /// The value of `--suite` that runs that suite: its name, or the path of its file.
    pub suite_argument: String,
    /// How long ago the run of that pass may have ended.
    pub max_age_ms: Option<u64>,
}

impl Requirement {
    /// Whether it asks for anything.
    pub(super) fn is_given(&self) -> bool {
        self.suite.is_some() || self.max_age_ms.is_some()
    }
}

/// A required suite, split into what it asks of each kind of device.
pub(super) struct RequiredSuite<'a> {
    spec: &'a BurnInSpec,
    of_card: Terms,
    of_host: Terms,
    of_port: Terms,
}

impl<'a> RequiredSuite<'a> {
    pub(super) fn new(spec: &'a BurnInSpec) -> Self {
        Self {
            spec,
            of_card: Terms::of(spec, DeviceKind::Gpu),
            of_host: Terms::of(spec, DeviceKind::Host),
            of_port: Terms::of(spec, DeviceKind::Port),
        }
    }

    pub(super) fn covers_hosts(&self) -> bool {
        self.spec.host && !self.of_host.tests.is_empty()
    }

    /// What it asks of a node's network as a whole, if it tests the network.
    pub(super) fn of_network(&self) -> Option<&Terms> {
        self.spec.network.is_some().then_some(&self.of_port)
    }

    /// What it asks of a device, or `None` if it does not cover the device.
    pub(super) fn terms_for(&self, device: &Device, node: &Inventory) -> Option<&Terms> {
        match device.kind {
            DeviceKind::Gpu => self.spec.gpus.then_some(&self.of_card),
            DeviceKind::Host => self.covers_hosts().then_some(&self.of_host),
            DeviceKind::Port => {
                let network = self.spec.network.as_ref()?;
                let (_, name) = device.id.split_once('/')?;
                let listed = super::ports::listed(node, name);
                let is_taken = listed.is_none_or(|port| network.takes(port));
                is_taken.then_some(&self.of_port)
            }
        }
    }
}

/// Tells which tests apply to a device. Of a card that its driver does not describe, all do.
pub(super) fn applying_to<'a>(device: &Device, node: &'a Inventory) -> impl Fn(Test) -> bool + 'a {
    let kind = device.kind;
    let mut cards = node.gpus.iter();
    let card = cards.find(|gpu| device.uuid.as_ref() == Some(&gpu.uuid));
    move |test| match kind {
        DeviceKind::Gpu if test.needs_two_cards() => node.gpus.len() > 1,
        DeviceKind::Gpu => card.is_none_or(|gpu| test.applies_to(gpu)),
        DeviceKind::Host => test.applies_to_host(),
        DeviceKind::Port => false,
    }
}

/// The burn-ins of one device, or of one node's network, that the state remembers.
#[derive(Clone, Copy, Default)]
pub(super) struct Past<'a> {
    /// The newest comes first.
    pub records: &'a [Record],
    /// No pass that began before this counts.
    last_fault: Option<Time>,
    /// A pass that was stored before its tests and its budget were kept.
    pub unrecorded_pass: Option<&'a Tested>,
}

impl<'a> Past<'a> {
    fn of(state: &'a DeviceState, fault_of_node: Option<Time>) -> Self {
        let last_fault = state.last_fault.max(fault_of_node);
        Self {
            records: &state.records,
            last_fault,
            unrecorded_pass: state.unrecorded_pass(last_fault),
        }
    }

    /// The passes since the last fault, the newest first.
    pub(super) fn passes(self) -> impl Iterator<Item = &'a Record> {
        let records = self.records.iter();
        records.filter(move |record| record.counts(self.last_fault))
    }

    /// The newest pass that was at least `required`, or else why there is none. With no terms, any
    /// pass will do.
    pub(super) fn pass_of(
        self,
        required: Option<&Terms>,
        applies: impl Fn(Test) -> bool,
    ) -> Result<&'a Tested, String> {
        let shortfall = |record: &Record| {
            record
                .terms
                .shortfall(required?, &record.left_out, &applies)
        };
        if let Some(pass) = self.passes().find(|pass| shortfall(pass).is_none()) {
            return Ok(&pass.tested);
        }
        if let Some(pass) = self.unrecorded_pass {
            return match required {
                None => Ok(pass),
                Some(_) => Err("an older fleetctl stored its pass without its budget".into()),
            };
        }
        let mut enough = self.records.iter().filter(|old| shortfall(old).is_none());
        if enough.any(|old| old.counts(None)) {
            return Err("it has had a fault since it passed".into());
        }
        let longest = self.passes().max_by_key(|pass| pass.terms.budget_ms());
        Err(match longest.and_then(shortfall) {
            Some(why) => format!("its best pass falls short: {why}"),
            None => "it has no pass".into(),
        })
    }

    /// When it was last given at least `required`, whatever came of that.
    pub(super) fn last_given(
        self,
        required: &Terms,
        applies: impl Fn(Test) -> bool,
    ) -> Option<Time> {
        let none_left_out = Default::default();
        let mut records = self.records.iter();
        let given = records.find(|record| {
            let shortfall = record.terms.shortfall(required, &none_left_out, &applies);
            shortfall.is_none()
        });
        given.map(Record::ended)
    }
}

impl FleetState {
    /// The burn-ins of a row's device.
    pub(super) fn past_of(&self, row: &Row) -> Past<'_> {
        let state = row.keys.first().and_then(|key| self.states.get(key));
        let Some(state) = state.filter(|_| row.presence != Presence::NewAdapter) else {
            return Past::default();
        };
        // A node that failed under the load of its cards says nothing of its cables.
        let node = self.states.get(&StateKey::of_node(&row.device.node));
        let node = node.filter(|_| row.device.kind != DeviceKind::Port);
        Past::of(state, node.and_then(|node| node.last_fault))
    }

    /// The tests that took a node's network as a whole. Each port answers for its own faults.
    pub(super) fn past_of_network(&self, node: &str) -> Past<'_> {
        let state = self.states.get(&StateKey::of_node(node));
        Past {
            records: state.map_or(&[], |state| &state.records),
            ..Past::default()
        }
    }
}
