//! The key under which the state of a card, a host, a port, a node or a leaf switch is kept.

use std::fmt;

use fleet_proto::ids::{DeviceId, NodeName};
use serde::{Deserialize, Serialize};

use crate::Device;

/// What a state is about. It is stored as `card/UUID`, `device/ID` or `node/NAME`.
///
/// The first release knows only those forms, so a leaf is stored as a node whose name no node can
/// have: `node/leaf:NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(into = "String", try_from = "String")]
pub enum StateKey {
    /// A card, which is followed by its UUID from slot to slot.
    Card(String),
    /// A host, a port, or a card whose UUID is not known.
    Device(DeviceId),
    /// A node as a whole.
    Node(NodeName),
    /// A leaf switch. With an empty name, it is the fabric as a whole.
    Leaf(String),
}

/// A stored key that is of none of the known kinds.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} names no card, device or node")]
pub struct UnknownStateKey(String);

impl StateKey {
    pub(super) fn of_device(device: &Device) -> Self {
        match &device.uuid {
            Some(uuid) => Self::Card(uuid.clone()),
            None => Self::Device(device.id.as_str().into()),
        }
    }

    pub(super) fn of_node(name: &str) -> Self {
        Self::Node(name.into())
    }
}

impl fmt::Display for StateKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Card(uuid) => write!(out, "card/{uuid}"),
            Self::Device(id) => write!(out, "device/{id}"),
            Self::Node(name) => write!(out, "node/{name}"),
            Self::Leaf(name) => write!(out, "node/leaf:{name}"),
        }
    }
}

impl From<StateKey> for String {
    fn from(key: StateKey) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for StateKey {
    type Error = UnknownStateKey;

    fn try_from(text: String) -> Result<Self, UnknownStateKey> {
        match text.split_once('/') {
            Some(("card", uuid)) => Ok(Self::Card(uuid.into())),
            Some(("device", id)) => Ok(Self::Device(id.into())),
            Some(("node", name)) => Ok(match name.strip_prefix("leaf:") {
                Some(leaf) => Self::Leaf(leaf.into()),
                None => Self::Node(name.into()),
            }),
            _ => Err(UnknownStateKey(text)),
        }
    }
}
