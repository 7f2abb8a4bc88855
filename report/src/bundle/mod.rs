//! The cover page of a return request: the archive that `fleetctl bundle` packs for a vendor.

mod port;

use fleet_diagnosis::{
    Action, CardHistory, Device, Health, HistoryEvent, HistoryKind, Report, Role, TestResult,
};
use fleet_proto::Inventory;
use fleet_proto::text::printable;

use crate::blame::DevicesById;
use crate::markdown::{self, code, plain, table};
use crate::{network, wording};

/// The command that makes NVIDIA's own report of a node, which vendors ask for.
pub const BUG_REPORT: &str = "sudo nvidia-bug-report.sh";

/// Reminds the reader that fleetctl does not decide a return.
pub const DISCLAIMER: &str =
    "fleetctl's verdict is supporting evidence. The vendor's own diagnostic has the last word.";

/// The cover quotes only the latest lines, and `xid.txt` has them all.
const MOST_XID_LINES: usize = 20;

/// What is known about the card, or the network port, that is to be returned.
pub struct ReturnRequest<'a> {
    /// Everything that has been recorded about the card.
    pub history: &'a CardHistory,
    /// The report of the run, cut down to the card and its controls.
    pub report: &'a Report,
    /// The card's entry in that report.
    pub card: &'a Device,
    /// The node's current inventory, if the card is still in it.
    pub node: Option<&'a Inventory>,
    /// The name that NVIDIA's bug report has in the archive, if the user gave one.
    pub bug_report: Option<&'a str>,
    /// Whether a later test has cleared the findings that the report shows.
    pub is_cleared: bool,
}

fn or_not_reported(value: Option<impl ToString>) -> String {
    value.map_or("not reported".into(), |value| value.to_string())
}

fn fact_row(name: &str, value: Option<impl ToString>) -> [String; 2] {
    [name.into(), or_not_reported(value)]
}

fn counter_row(
    name: &str,
    in_test: Option<impl ToString>,
    now: Option<impl ToString>,
) -> [String; 3] {
    [name.into(), or_not_reported(in_test), or_not_reported(now)]
}

fn test_row(device: &Device, test: &TestResult) -> [String; 6] {
    [
        device.id.clone(),
        test.role.to_string(),
        test.name.clone(),
        format!("{} of {}", test.failed_rounds, test.rounds),
        test.wrong.to_string(),
        test.checked.to_string(),
    ]
}

/// Whether an event came from the kernel log, and not from a run's verdict.
fn is_from_kernel_log(event: &HistoryEvent) -> bool {
    event.run.is_none() && (event.is(HistoryKind::Xid) || event.is(HistoryKind::Fault))
}

impl ReturnRequest<'_> {
    /// The lines that the kernel has logged about the card, oldest first.
    pub fn xid_lines(&self) -> Vec<String> {
        let events = self.history.events.iter();
        events
            .filter(|event| is_from_kernel_log(event))
            .map(|event| printable(&format!("{} {} {}", event.time, event.device, event.text)))
            .collect()
    }

    /// Whether it is a network port, which has no Xid errors and needs no report of NVIDIA's.
    pub fn is_of_port(&self) -> bool {
        network::is_port(self.card)
    }

    /// Says why the evidence does not support a return, if it does not.
    pub fn doubt(&self) -> Option<&'static str> {
        let findings = &self.report.findings;
        if findings.is_empty() && self.is_of_port() {
            Some("fleetctl has no finding against this port.")
        } else if findings.is_empty() {
            Some("fleetctl has no finding against this card.")
        } else if self.is_cleared {
            Some("A later retest has cleared these findings.")
        } else if findings
            .iter()
            .all(|finding| finding.action != Action::Replace)
        {
            Some("No finding calls for a replacement yet. Take each finding's next step first.")
        } else {
            None
        }
    }

    fn card_sections(&self) -> Vec<(&'static str, String)> {
        vec![
            ("The card", self.identity()),
            ("Findings", self.findings()),
            ("Failed tests and their controls", self.tests()),
            ("Error counters", self.counters()),
            ("Xid errors in the kernel log", self.latest_xids()),
            ("Other files", self.other_files()),
        ]
    }

    /// Writes the cover page, in Markdown.
    pub fn cover(&self) -> String {
        let sections = if self.is_of_port() {
            port::sections(self)
        } else {
            self.card_sections()
        };
        let mut out = self.introduction();
        for (title, body) in sections {
            out += &format!("\n## {title}\n{body}");
        }
        out
    }

    fn introduction(&self) -> String {
        let name = match &self.card.serial {
            Some(serial) => serial,
            None if self.is_of_port() => &self.card.id,
            None => &self.history.uuid,
        };
        let mut out = format!("# Return request: {}\n", plain(name));
        out += &markdown::simulated_warning(self.report);
        out += &format!("\n{DISCLAIMER}\n");
        if let Some(doubt) = self.doubt() {
            out += &format!("\n**{doubt}**\n");
        }
        out
    }

    fn identity(&self) -> String {
        let card = self.card;
        let host = self.node.and_then(|node| node.host.as_ref());
        let node_in_report = self.report.nodes.iter().find(|node| node.name == card.node);
        let driver = node_in_report.and_then(|node| node.driver.as_ref());
        let serial = card.serial.as_deref();
        let serial = serial.unwrap_or("not reported: read it off the card's label");
        let rows = [
            fact_row("Model", card.model.as_ref()),
            fact_row("Serial", Some(serial)),
            fact_row("UUID", card.uuid.as_ref()),
            fact_row("VBIOS", card.vbios.as_ref()),
            fact_row("Device", Some(&card.id)),
            fact_row("PCI address", card.pci_address.as_ref()),
            fact_row("Slot", card.slot.as_ref()),
            fact_row("Memory, MiB", card.memory_mib),
            fact_row("Power limit, W", card.power_limit_w),
            fact_row("Driver", driver),
            fact_row("Host's processor", host.map(|host| &host.cpu_model)),
            fact_row("Host's kernel", host.map(|host| &host.kernel)),
            fact_row("Highest temperature in the test, C", card.peak_c()),
        ];
        table(["Fact", "Value"], rows)
    }

    fn findings(&self) -> String {
        let mut out = format!("\n{}.\n", plain(&wording::report_title(self.report)));
        // The first section has said where the card is, so no finding needs to.
        let no_devices = DevicesById::new();
        for (number, finding) in (1..).zip(&self.report.findings) {
            out += &markdown::finding(number, finding, &no_devices);
        }
        out
    }

    /// The card's failed tests and its retests, and the tests of its controls.
    fn tests(&self) -> String {
        let mut rows = Vec::new();
        for device in &self.report.devices {
            for test in &device.tests {
                let is_evidence = if device.id == self.card.id {
                    test.wrong > 0 || test.role == Role::Retest
                } else {
                    test.role == Role::Control
                };
                if is_evidence {
                    rows.push(test_row(device, test));
                }
            }
        }
        if rows.is_empty() {
            return "\nNo test gave a wrong value, and none was repeated.\n".into();
        }
        let header = [
            "Device",
            "Role",
            "Test",
            "Failed rounds",
            "Wrong values",
            "Values checked",
        ];
        table(header, rows)
    }

    fn counters(&self) -> String {
        let mut gpus = self.node.iter().flat_map(|node| &node.gpus);
        let gpu = gpus.find(|gpu| gpu.uuid == self.history.uuid);
        let now = gpu.and_then(|gpu| gpu.health).unwrap_or_default();
        let in_test = self.card.health.as_ref();
        let rise = |counter: fn(&Health) -> Option<u64>| {
            in_test
                .and_then(counter)
                .map(|rise| format!("rose by {rise}"))
        };
        let rows = [
            counter_row(
                "Corrected ECC errors",
                rise(|health| health.ecc_corrected),
                now.ecc_corrected,
            ),
            counter_row(
                "Uncorrected ECC errors",
                rise(|health| health.ecc_uncorrected),
                now.ecc_uncorrected,
            ),
            counter_row(
                "Retired pages",
                in_test.and_then(|health| health.retired_pages),
                now.retired_pages,
            ),
            counter_row(
                "Remapped rows",
                in_test.and_then(|health| health.remapped_rows),
                now.remapped_rows,
            ),
            counter_row(
                "A remap failed",
                in_test.and_then(|health| health.remap_failed),
                now.remap_failed,
            ),
            counter_row(
                "SRAM errors past the threshold",
                in_test.and_then(|health| health.sram_threshold_exceeded),
                now.sram_threshold_exceeded,
            ),
            counter_row(
                "PCIe replays",
                rise(|health| health.pcie_replays),
                now.pcie_replays,
            ),
            counter_row(
                "NVLink errors",
                rise(|health| health.nvlink_errors),
                now.nvlink_errors,
            ),
        ];
        table(["Counter", "In the test", "Latest reading"], rows)
    }

    fn latest_xids(&self) -> String {
        let lines = self.xid_lines();
        if lines.is_empty() {
            return "\nNone is on record.\n".into();
        }
        let mut out = String::from("\n");
        for line in &lines[lines.len().saturating_sub(MOST_XID_LINES)..] {
            out += &format!("- {}\n", code(line));
        }
        out + "\n`xid.txt` has them all.\n"
    }

    fn other_files(&self) -> String {
        let bug_report = match self.bug_report {
            Some(name) => format!("`{name}`: NVIDIA's own report of the node."),
            None => {
                format!("**Missing:** the output of `{BUG_REPORT}`. The vendor will ask for it.")
            }
        };
        format!(
            "\n- `report.html` and `report.json`: the run, for this card and its controls.\n\
             - `history.json`: the card's slots, verdicts and failed jobs.\n\
             - {bug_report}\n"
        )
    }
}
