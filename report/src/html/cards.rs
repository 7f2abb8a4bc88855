//! Each device's details, compressed for the page's script to draw when they are wanted.

use std::collections::BTreeMap;
use std::io::{self, BufWriter};

use base64::prelude::*;
use flate2::Compression;
use flate2::write::GzEncoder;
use fleet_diagnosis::{Device, Report};
use maud::{Markup, html};
use serde::Serialize;

use crate::blame::{Blame, brief};

#[derive(Serialize)]
struct Card<'a> {
    #[serde(flatten)]
    device: &'a Device,
    summary: Option<String>,
    next_step: Option<String>,
}

#[derive(Serialize)]
struct Data<'a> {
    has_verdicts: bool,
    labels: BTreeMap<&'a str, &'a BTreeMap<String, String>>,
    devices: Vec<Card<'a>>,
}

/// JSON, gzip, base 64.
pub fn packed(report: &Report) -> io::Result<String> {
    let blame = Blame::of(report);
    let card = |device| {
        let finding = blame.behind(device);
        Card {
            device,
            summary: finding.map(|it| brief(&it.summary)),
            next_step: finding.map(|it| brief(&it.next_step)),
        }
    };
    let data = Data {
        has_verdicts: report.has_verdicts(),
        labels: report
            .nodes
            .iter()
            .map(|node| (&*node.name, &node.labels))
            .collect(),
        devices: report.devices.iter().map(card).collect(),
    };
    let mut out = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(4)));
    serde_json::to_writer(&mut out, &data)?;
    Ok(BASE64_STANDARD.encode(
        out.into_inner()
            .map_err(|error| error.into_error())?
            .finish()?,
    ))
}

pub fn section(report: &Report) -> Markup {
    html! {
        @if !report.devices.is_empty() {
            noscript { p { "Search and each card's charts need JavaScript." } }
            section #cards {}
        }
    }
}
