//! What a check before a job may stop the job for.

use crate::{Cause, Confidence, Device, Finding, Report, Verdict};

impl Report {
    /// The finding that gave a device its verdict, if it has one.
    pub fn reason_of(&self, device: &Device) -> Option<&Finding> {
        let of_its_code = |finding: &&Finding| device.reason.as_ref() == Some(&finding.code);
        let mut candidates = self.findings.iter().filter(of_its_code);
        let naming_it = candidates
            .clone()
            .find(|finding| finding.devices.contains(&device.id));
        naming_it.or_else(|| candidates.next())
    }

    /// The confirmed fault of this very device's hardware, if it has failed by one.
    pub fn confirmed_fault_of(&self, device: &Device) -> Option<&Finding> {
        self.findings.iter().find(|finding| {
            device.verdict == Verdict::Fail
                && finding.cause == Cause::Hardware
                && finding.confidence == Confidence::Confirmed
                && finding.devices.contains(&device.id)
        })
    }
}
