//! Each device's details, compressed into the page for its script to draw when they are wanted.

use std::collections::BTreeMap;
use std::io::{self, BufWriter};

use base64::prelude::*;
use flate2::Compression;
use flate2::write::GzEncoder;
use fleet_diagnosis::{Device, FlowSummary, Report};
use maud::{Markup, html};
use serde::Serialize;

use crate::blame::{Blame, brief};
use crate::{network, state};

/// The gzip level, which trades the page's size against the time to make it.
const GZIP_LEVEL: u32 = 4;

/// A device, and the text of the finding behind its verdict. It is `Card` in `assets/types.d.ts`.
#[derive(Serialize)]
struct Card<'a> {
    #[serde(flatten)]
    device: &'a Device,
    summary: Option<String>,
    next_step: Option<String>,
    /// In the fleet's state, what it was given and when.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    given: Vec<String>,
}

/// All that the script reads. It is `Data` in `assets/types.d.ts`.
#[derive(Serialize)]
struct Data<'a> {
    has_verdicts: bool,
    /// Each node's labels, by its name.
    labels: BTreeMap<&'a str, &'a BTreeMap<String, String>>,
    devices: Vec<Card<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    flows: Option<&'a [FlowSummary]>,
}

impl<'a> Data<'a> {
    fn of(report: &'a Report) -> Self {
        let blame = Blame::of(report);
        let card = |device| {
            let finding = blame.behind(device);
            Card {
                device,
                summary: finding.map(|finding| brief(&finding.summary)),
                next_step: finding.map(|finding| brief(&finding.next_step)),
                given: state::lines_of(device),
            }
        };
        let nodes = report.nodes.iter();
        Self {
            has_verdicts: report.has_verdicts(),
            labels: nodes.map(|node| (&*node.name, &node.labels)).collect(),
            devices: report.devices.iter().map(card).collect(),
            flows: report.network.as_ref().map(|network| &*network.flows),
        }
    }
}

/// The script's data: JSON, compressed with gzip, in base 64.
pub(super) fn packed_data(report: &Report) -> io::Result<String> {
    let mut writer = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(GZIP_LEVEL)));
    serde_json::to_writer(&mut writer, &Data::of(report))?;
    let encoder = writer.into_inner().map_err(|error| error.into_error())?;
    Ok(BASE64_STANDARD.encode(encoder.finish()?))
}

/// The empty section that the script fills with charts.
pub(super) fn section(report: &Report) -> Markup {
    html! {
        @if !report.devices.is_empty() {
            @if network::is_only_subject(report) {
                noscript { p { "Search and each port's details need JavaScript." } }
            } @else {
                noscript { p { "Search and each card's charts need JavaScript." } }
            }
            section #cards {}
        }
    }
}
