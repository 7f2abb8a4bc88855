//! Views of the report and of the coordinator's lists. Internal to fleetctl.
//!
//! A view only presents what `fleet_diagnosis` has decided, and takes the time as an argument.
//! Text from nodes, logs and users can hold anything, so each format escapes it in its own way.

pub mod access;
mod analysis;
mod blame;
pub mod bundle;
pub mod chat;
pub mod checks;
mod csv;
mod diff;
pub mod events;
#[cfg(test)]
mod fixture;
mod history;
pub mod html;
mod junit;
mod layout;
pub mod lists;
mod live;
mod markdown;
pub mod metrics;
mod network;
mod ocp;
mod speeds;
mod state;
mod terminal;
mod wording;

pub use self::csv::csv;
pub use self::diff::diff_text;
pub use self::history::{any_history_text, history_text};
pub use self::junit::junit;
pub use self::layout::Style;
pub use self::markdown::markdown;
pub use self::ocp::ocp;
pub use self::terminal::text;
pub use self::wording::{SIMULATED, title};

/// Writes a value as indented JSON, with a final newline.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    serde_json::to_string_pretty(value).map(|text| text + "\n")
}

/// Builds the JSON Schema of the report, which `docs/report.schema.json` publishes.
pub fn schema() -> schemars::Schema {
    let settings = schemars::generate::SchemaSettings::draft2020_12().for_serialize();
    settings
        .into_generator()
        .into_root_schema_for::<fleet_diagnosis::Report>()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_published_schema_is_the_current_one() {
        let current = super::json(&super::schema()).unwrap();
        assert!(
            current == include_str!("../../docs/report.schema.json"),
            "run `fleetctl schema > docs/report.schema.json`"
        );
    }
}
