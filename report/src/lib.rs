//! Views of the report and of the coordinator's lists. Internal to fleetctl.
//! Each format escapes text from nodes itself, so that it stays text.

pub mod access;
mod blame;
pub mod bundle;
pub mod chat;
pub mod checks;
mod diff;
pub mod events;
pub mod html;
mod jobs;
mod junit;
mod layout;
pub mod lists;
mod markdown;
pub mod metrics;
mod sheet;
mod speeds;
mod terminal;
mod wording;

pub use diff::diff_text;
pub use jobs::life_text;
pub use junit::junit;
pub use layout::Style;
pub use markdown::markdown;
pub use sheet::csv;
pub use terminal::text;
pub use wording::{SIMULATED, title};

/// Pretty, with a final newline.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    serde_json::to_string_pretty(value).map(|text| text + "\n")
}

/// The report's JSON Schema.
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
        let is_current =
            super::json(&super::schema()).unwrap() == include_str!("../../docs/report.schema.json");
        assert!(
            is_current,
            "run `fleetctl schema > docs/report.schema.json`"
        );
    }
}
