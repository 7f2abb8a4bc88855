//! Views of the report and of the coordinator's lists. Internal to fleetctl.
//! Text from nodes is made printable here, so that it cannot steer a terminal.

pub mod access;
mod jobs;
mod layout;
pub mod lists;
mod terminal;

pub use jobs::life_text;
pub use layout::Style;
pub use terminal::text;

/// Pretty, with a final newline.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    serde_json::to_string_pretty(value).map(|text| text + "\n")
}
