//! The cover page of a return request.

use fleet_diagnosis::{CardHistory, Device, Report, Role};
use fleet_proto::Inventory;

use crate::markdown::{self, code, plain, table};
use crate::wording::SIMULATED;

pub const BUG_REPORT: &str = "sudo nvidia-bug-report.sh";
pub const LAST_WORD: &str =
    "fleetctl's verdict is supporting evidence. The vendor's own diagnostic has the last word.";

pub struct Dossier<'a> {
    pub life: &'a CardHistory,
    /// Cut down to the card and its controls.
    pub report: &'a Report,
    pub card: &'a Device,
    /// As it is now, if the card is still in it.
    pub node: Option<&'a Inventory>,
    /// The file's name in the archive.
    pub bug_report: Option<&'a str>,
    /// A later test has cleared what the report shows.
    pub is_cleared: bool,
}

fn said(value: Option<impl ToString>) -> String {
    value.map_or("not reported".into(), |it| it.to_string())
}

impl Dossier<'_> {
    pub fn xid_lines(&self) -> Vec<String> {
        let logged = self
            .life
            .events
            .iter()
            .filter(|it| it.run.is_none() && ["xid", "fault"].contains(&&*it.kind));
        logged
            .map(|it| {
                fleet_proto::text::printable(&format!("{} {} {}", it.time, it.device, it.text))
            })
            .collect()
    }

    /// Why this is no ground for a return, if it is none.
    pub fn doubt(&self) -> Option<&'static str> {
        let replaces =
            |it: &fleet_diagnosis::Finding| it.action == fleet_diagnosis::Action::Replace;
        match () {
            () if self.report.findings.is_empty() => {
                Some("fleetctl has no finding against this card.")
            }
            () if self.is_cleared => Some("A retest has cleared these findings since."),
            () if !self.report.findings.iter().any(replaces) => {
                Some("No finding calls for a replacement yet. Take each finding's next step first.")
            }
            () => None,
        }
    }

    fn identity(&self) -> String {
        let card = self.card;
        let host = self.node.and_then(|it| it.host.as_ref());
        let driver = self
            .report
            .nodes
            .iter()
            .find(|it| it.name == card.node)
            .and_then(|it| it.driver.clone());
        let facts = [
            ("Model", card.model.clone()),
            (
                "Serial",
                card.serial
                    .clone()
                    .or(Some("not reported: read it off the card's label".into())),
            ),
            ("UUID", card.uuid.clone()),
            ("VBIOS", card.vbios.clone()),
            ("Device", Some(card.id.clone())),
            ("PCI address", card.pci_address.clone()),
            ("Slot", card.slot.clone()),
            ("Memory, MiB", card.memory_mib.map(|it| it.to_string())),
            (
                "Power limit, W",
                card.power_limit_w.map(|it| it.to_string()),
            ),
            ("Driver", driver),
            ("Host's processor", host.map(|it| it.cpu_model.clone())),
            ("Host's kernel", host.map(|it| it.kernel.clone())),
            (
                "Peak temperature in the test, C",
                card.peak_c().map(|it| it.to_string()),
            ),
        ];
        table(
            ["Fact", "Value"],
            facts.map(|(name, value)| [name.into(), said(value)]),
        )
    }

    fn counters(&self) -> String {
        let gpu = self
            .node
            .and_then(|node| node.gpus.iter().find(|gpu| gpu.uuid == self.life.uuid));
        let now = gpu.and_then(|it| it.health).unwrap_or_default();
        let test = self.card.health.as_ref();
        let rise = |field: fn(&fleet_diagnosis::Health) -> Option<u64>| {
            said(test.and_then(field).map(|it| format!("rose by {it}")))
        };
        let rows = [
            (
                "Corrected ECC errors",
                rise(|it| it.ecc_corrected),
                said(now.ecc_corrected),
            ),
            (
                "Uncorrected ECC errors",
                rise(|it| it.ecc_uncorrected),
                said(now.ecc_uncorrected),
            ),
            (
                "Retired pages",
                said(test.and_then(|it| it.retired_pages)),
                said(now.retired_pages),
            ),
            (
                "Remapped rows",
                said(test.and_then(|it| it.remapped_rows)),
                said(now.remapped_rows),
            ),
            (
                "A remap failed",
                said(test.and_then(|it| it.remap_failed)),
                said(now.remap_failed),
            ),
            (
                "SRAM errors past the threshold",
                said(test.and_then(|it| it.sram_threshold_exceeded)),
                said(now.sram_threshold_exceeded),
            ),
            (
                "PCIe replays",
                rise(|it| it.pcie_replays),
                said(now.pcie_replays),
            ),
            (
                "NVLink errors",
                rise(|it| it.nvlink_errors),
                said(now.nvlink_errors),
            ),
        ];
        table(
            ["Counter", "In the test", "At the node's last survey"],
            rows.map(|(name, then, now)| [name.into(), then, now]),
        )
    }

    fn tests(&self) -> String {
        let results = self.report.devices.iter().flat_map(|device| {
            let is_own = device.id == self.card.id;
            let telling = device.tests.iter().filter(move |it| {
                if is_own {
                    it.wrong > 0 || it.role == Role::Retest
                } else {
                    it.role == Role::Control
                }
            });
            telling.map(|it| {
                let rounds = format!("{} of {}", it.failed_rounds, it.rounds);
                [
                    device.id.clone(),
                    it.role.to_string(),
                    it.name.clone(),
                    rounds,
                    it.wrong.to_string(),
                    it.checked.to_string(),
                ]
            })
        });
        match results.collect::<Vec<_>>() {
            rows if rows.is_empty() => {
                "\nNo test gave a wrong value, and none was repeated.\n".into()
            }
            rows => table(
                [
                    "Device",
                    "Role",
                    "Test",
                    "Failed rounds",
                    "Wrong values",
                    "Checked",
                ],
                rows,
            ),
        }
    }

    pub fn cover(&self) -> String {
        let mut out = format!(
            "# Return request: {}\n",
            plain(self.card.serial.as_ref().unwrap_or(&self.life.uuid))
        );
        out.extend(
            self.report
                .simulated
                .then(|| format!("\n> **{SIMULATED}**\n")),
        );
        out += &format!("\n{LAST_WORD}\n");
        out.extend(self.doubt().map(|doubt| format!("\n**{doubt}**\n")));
        out += &format!("\n## The card\n{}", self.identity());
        out += &format!(
            "\n## Findings\n\n{}.\n",
            plain(&crate::wording::heading(self.report).0)
        );
        out.extend(
            (1..)
                .zip(&self.report.findings)
                .map(|(number, it)| markdown::finding(number, it, &Default::default())),
        );
        out += &format!(
            "\n## Failing tests, and their controls\n{}\n## Counters\n{}\n## Xid lines\n\n",
            self.tests(),
            self.counters()
        );
        let lines = self.xid_lines();
        out.extend(
            lines
                .iter()
                .rev()
                .take(20)
                .rev()
                .map(|line| format!("- {}\n", code(line))),
        );
        out += if lines.is_empty() {
            "None is on record.\n"
        } else {
            "\n`xid.txt` has them all.\n"
        };
        out += "\n## Other files\n\n- `report.html` and `report.json`: the run, for this card and its controls.\n";
        out += "- `history.json`: the card's slots, verdicts and failed jobs.\n";
        out + &match self.bug_report {
            Some(name) => format!("- `{name}`: NVIDIA's own report of the node.\n"),
            None => format!(
                "- **Missing:** the output of `{BUG_REPORT}`, which the vendor will ask for.\n"
            ),
        }
    }
}
