//! Writes down what one burn-in gave a device, for later sign-offs.

use fleet_proto::{BurnInSpec, Inventory, Test};

use crate::fleet_state::criteria::TestSet;
use crate::fleet_state::records::Record;
use crate::fleet_state::sign_off::applying_to;
use crate::fleet_state::terms::Terms;
use crate::fleet_state::time::Time;
use crate::{Code, Device, DeviceKind, Property, Tested, Verdict};

/// Whether the burn-in got as far as the device, which it does not if that is busy or unreachable.
pub(super) fn was_given(device: &Device) -> bool {
    let reason = device.reason.as_deref().and_then(Code::from_id);
    !reason.is_some_and(|code| code.has(Property::MereAbsence))
}

/// The record of a device that had all of `spec`. Its start is set once the update is complete.
pub(super) fn whole(
    spec: &BurnInSpec,
    kind: DeviceKind,
    verdict: Verdict,
    tested: &Tested,
) -> Record {
    Record {
        tested: tested.clone(),
        began: Time::default(),
        verdict,
        terms: Terms::of(spec, kind),
        left_out: TestSet::default(),
        skipped: TestSet::default(),
    }
}

/// The test of a link has no entry among a card's own, but gives it a speed.
fn has_result(device: &Device, test: Test) -> bool {
    match (test, &device.speeds) {
        (Test::Peer, Some(speeds)) => speeds.peer_gb_per_s.is_some(),
        _ => device.tests.iter().any(|result| result.name == test.name()),
    }
}

/// The record of a card or a host. `had_partner` says that a card's links could be tested.
pub(super) fn of_loaded(
    spec: &BurnInSpec,
    device: &Device,
    node: &Inventory,
    had_partner: bool,
    tested: &Tested,
) -> Record {
    let mut record = whole(spec, device.kind, device.verdict, tested);
    let applies = applying_to(device, node);
    let mut ran = Vec::new();
    let mut left_out = Vec::new();
    let mut skipped = Vec::new();
    for test in record.terms.tests.known().filter(|&test| applies(test)) {
        if !node.can_run(test) || (test.needs_two_cards() && !had_partner) {
            left_out.push(test);
        } else if has_result(device, test) {
            ran.push(test);
        } else if device.verdict != Verdict::Pass {
            // Its trouble may have ended the burn-in early.
            left_out.push(test);
        } else if test.is_basic() {
            ran.push(test);
        } else {
            skipped.push(test);
        }
    }
    // A lone card that later gets a neighbour has had no test of that link.
    if record.terms.tests.contains(Test::Peer) && !applies(Test::Peer) {
        left_out.push(Test::Peer);
    }
    record.left_out = left_out.into_iter().collect();
    record.skipped = skipped.into_iter().collect();
    record.tested.test_count = Some(ran.len());
    if !tested.every_test {
        record.tested.tests = ran.iter().map(|test| test.name().into()).collect();
    }
    record
}
