//! The metrics of the fleet's passes, and of its sign-off.

use fleet_diagnosis::{Device, DeviceKind, Report, Verb};

use super::cards::short_labels;
use super::{Labels, NO_LABELS, gauge, unix_seconds};
use crate::state;
use crate::wording::or_blank;

/// A series for each pass that stands. Of two with the same labels, the newer counts.
fn pass_series(device: &Device) -> impl Iterator<Item = (Labels, u64)> {
    device.passes.iter().rev().filter_map(|pass| {
        let mut labels = short_labels(device);
        labels.extend([
            ("suite", pass.suite.clone()),
            ("tests", or_blank(pass.test_count)),
            ("budget_seconds", or_blank(pass.budget_seconds)),
            ("every_test", pass.every_test.to_string()),
        ]);
        Some((labels, unix_seconds(&pass.time)?))
    })
}

fn sign_off_series(report: &Report) -> Option<(Labels, u64)> {
    let sign_off = report.sign_off.as_ref()?;
    let labels = vec![
        ("suite", or_blank(sign_off.suite.as_ref())),
        ("max_age_seconds", or_blank(sign_off.max_age_seconds)),
    ];
    Some((labels, sign_off.met.into()))
}

/// These metrics, of which only the fleet's state has any.
pub(super) fn of_passes(report: &Report) -> String {
    if report.kind != Verb::Fleet {
        return String::new();
    }
    let of_kind = |kind| {
        report
            .devices
            .iter()
            .filter(move |device| device.kind == kind)
    };
    let tested_hosts = state::nodes_with_tested_host(report).len();
    let untested_hosts = report.nodes.len().saturating_sub(tested_hosts);
    [
        gauge(
            "gpu_passed_timestamp_seconds",
            "When the card passed such a burn-in, with no fault since",
            of_kind(DeviceKind::Gpu).flat_map(pass_series),
        ),
        gauge(
            "host_passed_timestamp_seconds",
            "When the host passed such a burn-in, with no fault since",
            of_kind(DeviceKind::Host).flat_map(pass_series),
        ),
        gauge(
            "hosts_never_tested",
            "Nodes whose own memory and cores no burn-in has tested",
            [(NO_LABELS, untested_hosts as u64)],
        ),
        gauge(
            "signed_off",
            "1 if every device meets --require and --max-age",
            sign_off_series(report),
        ),
    ]
    .concat()
}
