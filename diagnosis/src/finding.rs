//! What can be asked of a finding, and the steps by which rules build one.

use crate::rules::idle_ports;
use crate::{Code, Exhibit, Finding, Property};

/// A fleet can give more lines of evidence than anyone reads, so those beyond this are counted.
const MOST_LINES_CITED: usize = 20;

impl Finding {
    /// Its code, unless that comes from a user's rules or from a newer version.
    pub fn known_code(&self) -> Option<Code> {
        Code::from_id(&self.code)
    }

    /// Whether it has this code.
    pub fn is(&self, code: Code) -> bool {
        self.code == code
    }

    /// Whether its code has the property. A code that this version does not know has none.
    pub fn has(&self, property: Property) -> bool {
        self.known_code().is_some_and(|code| code.has(property))
    }

    /// Whether a retest needs sound cards beside the culprit, to compare with or as a control.
    pub fn needs_peers(&self) -> bool {
        self.has(Property::ComparesCards) || self.has(Property::NeedsControl)
    }

    /// How many sound nodes a retest needs beside `odd` ones, so that the sound ones set the norm.
    /// `None` if the finding does not compare nodes.
    pub fn sound_nodes_needed(&self, odd: usize) -> Option<usize> {
        if self.has(Property::AcceptsMinorityBuild) {
            return Some(idle_ports::sound_nodes_needed(odd));
        }
        self.has(Property::ComparesNodes).then_some(odd + 1)
    }

    /// The nodes that it names, and the nodes of the devices that it names.
    pub fn places(&self) -> impl Iterator<Item = &str> {
        let of_devices = self.devices.iter().filter_map(|id| {
            let (node, _device) = id.split_once('/')?;
            Some(node)
        });
        of_devices.chain(self.nodes.iter().map(String::as_str))
    }

    /// Names one device as the culprit.
    pub(crate) fn on_device(self, id: &str) -> Self {
        Self {
            devices: vec![id.into()],
            follows: vec!["device".into()],
            ..self
        }
    }

    /// Adds lines of evidence.
    pub(crate) fn citing(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        let exhibit = |text| Exhibit {
            text,
            ..Exhibit::default()
        };
        let mut lines = lines.into_iter();
        let cited = lines.by_ref().take(MOST_LINES_CITED);
        self.evidence.extend(cited.map(exhibit));
        let more = lines.count();
        if more > 0 {
            self.evidence.push(exhibit(format!("and {more} more")));
        }
        self
    }
}
