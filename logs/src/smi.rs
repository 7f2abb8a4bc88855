//! Follows the output of `nvidia-smi`, in which a line means something only under its card and its heading.

use crate::fixed_regex;
use crate::line::pci_address;

/// Lines that show such output, or a piece cut from it, to have begun.
pub const OPENING: &str = r"NVSMI LOG|<nvidia_smi_log|<gpu id=|GPU [0-9a-f]{8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d\s*$|NVIDIA-SMI \d|(Remapped Rows|Retired Pages|ECC Errors|Clocks (Throttle|Event) Reasons|Volatile|Aggregate)\s*$|Slowdown\s+: Active|Failure Occurred\s+:|<remapped_row";
/// It has ended after this many lines in a row that are none of its own.
const PATIENCE: u32 = 12;
/// Headings that stand under another, and do not replace it.
const SUBHEADINGS: [&str; 4] = [
    "single bit",
    "double bit",
    "single bit ecc",
    "double bit ecc",
];

#[derive(Default)]
pub struct Smi {
    patience: u32,
    pub pci_address: String,
    heading: String,
    subheading: String,
}

impl Smi {
    pub fn is_open(&self) -> bool {
        self.patience > 0
    }

    /// Rewrites a line of `-q` or of XML as "smi: heading / key = value". Any other line gives nothing.
    pub fn rewrite(&mut self, line: &str) -> Option<String> {
        if fixed_regex!(&format!("(?i-u){OPENING}")).is_match(line) {
            self.patience = PATIENCE;
        } else if self.patience == 0 {
            return None;
        }
        self.patience -= 1;
        let plain = |text: &str| text.trim().replace('_', " ").to_lowercase();
        let card = fixed_regex!(
            r#"(?i-u)(?:GPU |<gpu id="|\| *)([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})\.\d(?:\s*$|"| +O[nf])"#
        );
        let pair =
            fixed_regex!(r"<(\w+)>([^<]*)</|(?:^|: |\] )\s*([A-Za-z][\w ./()-]*?)\s+: (.*)$");
        let heading = fixed_regex!(r"<(\w+)>\s*$|(?:^|: |\] )\s*([A-Z][\w ]{2,40})$");
        let mut rewritten = None;
        if let Some(found) = card.captures(line) {
            *self = Self {
                pci_address: pci_address(&found[1]).unwrap_or_default(),
                ..Self::default()
            };
        } else if let Some(found) = pair.captures(line) {
            let parts: Vec<_> = found
                .iter()
                .skip(1)
                .flatten()
                .map(|part| plain(part.as_str()))
                .collect();
            rewritten = Some(format!(
                "smi: {} / {}{}",
                self.heading,
                self.subheading,
                parts.join(" = ")
            ));
        } else if let Some(found) = heading
            .captures(line.trim_end())
            .and_then(|found| found.iter().skip(1).flatten().next())
        {
            rewritten = Some(format!("smi: {}", found.as_str()));
            match plain(found.as_str()) {
                name if SUBHEADINGS.contains(&&*name) => self.subheading = name + " / ",
                name => (self.heading, self.subheading) = (name, String::new()),
            }
        } else if !line.trim_start().starts_with(['|', '+', '<']) {
            if self.patience == 0 {
                *self = Self::default();
            }
            return None;
        }
        self.patience = PATIENCE;
        rewritten
    }
}
