//! Checks an agent's hello before anything of it is kept.

use fleet_proto::{BURN_IN_CAPABILITY, Hello, Inventory, PROTOCOL, ids, text};
use prost::Message;
use tonic::Status;

use crate::error::invalid_argument;

pub const MAX_HELLO_BYTES: usize = 256 << 10;
const MAX_START_ID_BYTES: usize = 128;
const MAX_VERSION_CHARS: usize = 40;

/// Whether an agent may name one of its starts so.
pub fn is_start_id(text: &str) -> bool {
    (1..=MAX_START_ID_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Gives the hello's inventory, or says why the agent is turned away.
pub fn check(hello: &Hello) -> Result<&Inventory, Status> {
    let inventory = match &hello.inventory {
        Some(inventory) if inventory.host.is_some() => inventory,
        _ => return Err(Status::invalid_argument("the hello has no inventory")),
    };
    let can_burn_in = hello
        .capabilities
        .iter()
        .any(|name| name == BURN_IN_CAPABILITY);
    if hello.protocol != PROTOCOL || !can_burn_in {
        let ours = env!("CARGO_PKG_VERSION");
        let theirs = text::shorten(&inventory.agent_version, MAX_VERSION_CHARS);
        let older = if hello.protocol > PROTOCOL {
            "coordinator"
        } else {
            "agent"
        };
        return Err(Status::failed_precondition(format!(
            "agent {theirs} speaks protocol {}, and coordinator {ours} protocol {PROTOCOL}: \
             upgrade the {older}",
            hello.protocol
        )));
    }
    if inventory.has_too_many_cards() || inventory.labels.len() > ids::MAX_LABELS {
        return Err(Status::invalid_argument(format!(
            "a node may have {} cards and {} labels",
            ids::MAX_CARDS,
            ids::MAX_LABELS
        )));
    }
    if hello.encoded_len() > MAX_HELLO_BYTES || !is_start_id(&hello.start_id) {
        return Err(Status::invalid_argument(
            "a hello has up to 256 KiB, and a start id of up to 128 letters and digits",
        ));
    }
    for (key, value) in &inventory.labels {
        ids::check_label(key, value).map_err(invalid_argument)?;
    }
    ids::check_node_name(&inventory.node).map_err(invalid_argument)?;
    Ok(inventory)
}
