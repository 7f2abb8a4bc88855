//! What `--nodes` means.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use crate::hostlist::{self, HostlistError};
use crate::ids::{self, NameError};

/// Why a text selects no nodes.
#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    /// Its brackets or ranges are wrong.
    #[error(transparent)]
    Hostlist(#[from] HostlistError),
    /// One of its names or labels is not allowed.
    #[error(transparent)]
    Name(#[from] NameError),
    /// It has no term at all.
    #[error("it selects nothing: give `all`, a hostlist such as gpu[01-16], or a label")]
    Empty,
}

/// A choice of nodes. Names add nodes and labels narrow them, so a mix never loads more than either
/// part would.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// The nodes that were named. `None` is every node.
    pub names: Option<BTreeSet<String>>,
    /// A node needs one of the values of each key.
    pub labels: BTreeMap<String, BTreeSet<String>>,
}

impl Selection {
    /// Whether it takes the node with that name and those labels.
    pub fn admits(&self, name: &str, labels: &BTreeMap<String, String>) -> bool {
        let is_named = self.names.as_ref().is_none_or(|names| names.contains(name));
        let has_label = |(key, values): (&String, &BTreeSet<String>)| {
            labels.get(key).is_some_and(|value| values.contains(value))
        };
        is_named && self.labels.iter().all(has_label)
    }

    /// Reads a hostlist of valid node names, as `--expect-nodes` takes.
    pub fn parse_names(text: &str) -> Result<BTreeSet<String>, SelectionError> {
        let names = hostlist::expand(text)?;
        for name in &names {
            ids::check_node_name(name)?;
        }
        Ok(names.into_iter().collect())
    }
}

impl FromStr for Selection {
    type Err = SelectionError;

    fn from_str(text: &str) -> Result<Self, SelectionError> {
        let mut selection = Self::default();
        let mut hosts = Vec::new();
        let mut all = false;
        for term in hostlist::terms(text) {
            if term == "all" {
                all = true;
            } else if term.contains('=') {
                let (key, value) = ids::parse_label(term)?;
                selection.labels.entry(key).or_default().insert(value);
            } else {
                hosts.push(term);
            }
        }
        if !all && hosts.is_empty() && selection.labels.is_empty() {
            return Err(SelectionError::Empty);
        }
        let names = Self::parse_names(&hosts.join(","))?;
        selection.names = (!all && !names.is_empty()).then_some(names);
        Ok(selection)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(text: &str) -> String {
        let selection: Selection = text.parse().unwrap();
        let fleet = [
            ("n1", "r1", "a"),
            ("n2", "r1", "b"),
            ("n3", "r2", "a"),
            ("n4", "r3", "a"),
        ];
        let admitted = fleet.into_iter().filter(|(name, rack, zone)| {
            selection.admits(
                name,
                &[
                    ("rack".into(), (*rack).into()),
                    ("zone".into(), (*zone).into()),
                ]
                .into(),
            )
        });
        hostlist::fold(admitted.map(|(name, ..)| name))
    }

    #[test]
    fn names_add_and_labels_narrow() {
        assert_eq!(selected("all"), "n[1-4]");
        assert_eq!(selected("n[1-2],n4"), "n[1-2,4]");
        assert_eq!(selected("rack=r1,rack=r2"), "n[1-3]");
        assert_eq!(selected("rack=r1,zone=a"), "n1");
        assert_eq!(selected("n[2-4] zone=a"), "n[3-4]");
        assert_eq!(selected("row=1"), "");
    }

    #[test]
    fn an_empty_selection_is_not_all() {
        for text in ["", " , ", "rack=", "n1/gpu0"] {
            assert!(text.parse::<Selection>().is_err(), "{text:?}");
        }
    }
}
