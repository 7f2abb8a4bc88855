//! `fleetctl bundle`: one card's evidence, and none of the rest of the fleet, in one archive.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use fleet_diagnosis::{CardHistory, Cause, Device, Report};
use fleet_platform::unix_ms;
use fleet_proto::text::printable;
use fleet_proto::{CardLifeRequest, ids};
use fleet_report::bundle::{BUG_REPORT, Dossier, LAST_WORD};
use serde_json::json;

use crate::cli::Bundle;
use crate::output::say;
use crate::outputs::draft_beside;
use crate::queries::print;
use crate::session::{self, Need, Session};

const MOST_BUG_REPORT_BYTES: u64 = 1 << 30;

/// With its name in the archive.
fn read_bug_report(path: &Path) -> Result<(&'static str, Vec<u8>)> {
    let read = || {
        let file = File::open(path)?;
        let mut bytes = Vec::new();
        ensure!(
            file.metadata()?.len() <= MOST_BUG_REPORT_BYTES,
            "it is larger than 1 GiB"
        );
        file.take(MOST_BUG_REPORT_BYTES).read_to_end(&mut bytes)?;
        ensure!(!bytes.is_empty(), "it is empty");
        Ok((
            if bytes.starts_with(&[0x1f, 0x8b]) {
                "nvidia-bug-report.log.gz"
            } else {
                "nvidia-bug-report.log"
            },
            bytes,
        ))
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

fn ask_for_bug_report(node: &str) -> Result<Option<PathBuf>> {
    say(&format!(
        "A vendor will ask for what `{BUG_REPORT}` writes on {node}."
    ));
    write!(io::stderr(), "That file, or Enter to go on without it: ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(Some(answer.trim())
        .filter(|path| !path.is_empty())
        .map(Into::into))
}

/// Leaves the card, its controls, and the findings that blame it.
fn cut_down(mut report: Report, card: &Device) -> Report {
    report.findings.append(&mut report.acknowledged);
    report
        .findings
        .retain(|it| it.cause == Cause::Hardware && it.devices.contains(&card.id));
    report
        .devices
        .retain(|it| it.id == card.id || it.control_for.contains(&card.id));
    report
        .nodes
        .retain(|node| report.devices.iter().any(|it| it.node == node.name));
    report.links.retain(|link| link.devices.contains(&card.id));
    // A job's output is its owner's.
    report
        .trials
        .iter_mut()
        .for_each(|trial| trial.output.clear());
    let notes = vec![format!(
        "This is the part about {} and its controls.",
        card.id
    )];
    Report {
        cause: report.findings.first().map_or(Cause::None, |it| it.cause),
        exclude: None,
        notes,
        ..report
    }
}

fn pack(path: &Path, folder: &str, files: &[(&str, Vec<u8>)]) -> io::Result<()> {
    let mut archive =
        tar::Builder::new(GzEncoder::new(draft_beside(path)?, Compression::default()));
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(unix_ms() / 1000);
        archive.append_data(&mut header, format!("{folder}/{name}"), &bytes[..])?;
    }
    Ok(archive
        .into_inner()?
        .finish()?
        .persist_noclobber(path)
        .map(drop)?)
}

/// The report, the card as it appears there, and whether it has been cleared since.
async fn evidence(
    session: &mut Session,
    life: &CardHistory,
    run: Option<u64>,
) -> Result<(Report, Device, bool)> {
    let own = |report: &Report| {
        report
            .devices
            .iter()
            .find(|it| it.uuid.as_ref() == Some(&life.uuid))
            .cloned()
    };
    let state = session.fleet("all".into()).await?.0;
    let now = own(&state);
    let open = state.findings.iter().chain(&state.acknowledged);
    let mut open: Vec<_> = open
        .filter(|it| {
            it.cause == Cause::Hardware && now.iter().any(|now| it.devices.contains(&now.id))
        })
        .cloned()
        .collect();
    open.sort_by_key(|it| (it.action, it.confidence));
    let in_a_run = match open.first() {
        Some(gravest) => gravest.open.as_ref().and_then(|it| it.run),
        None => life
            .events
            .iter()
            .rfind(|it| it.kind == "fault" && it.run.is_some())
            .and_then(|it| it.run),
    };
    let tested = now
        .as_ref()
        .and_then(|it| it.tested.as_ref())
        .map(|it| it.run)
        .filter(|_| open.is_empty());
    let report = match run.or(in_a_run).or(tested) {
        Some(id) => match session.report(id).await {
            // Old runs may have been deleted, and their open findings never are.
            Err(error)
                if run.is_none()
                    && error
                        .downcast_ref()
                        .is_some_and(|it: &tonic::Status| it.code() == tonic::Code::NotFound) =>
            {
                state
            }
            report => report?.0,
        },
        None => state,
    };
    // An experiment's report has no devices, and calls the card what it was called then.
    let then = life
        .events
        .iter()
        .rfind(|it| it.run.is_some() && it.run == report.run.as_ref().map(|run| run.id));
    let is_in_fleet = now.is_some();
    let in_trials = now.filter(|_| report.devices.is_empty()).map(|now| Device {
        id: then.map_or(now.id.clone(), |it| it.device.clone()),
        ..now
    });
    let card = own(&report).or(in_trials).with_context(|| {
        format!(
            "{} was not in that run; `fleetctl history` lists its runs",
            life.device
        )
    })?;
    let report = cut_down(report, &card);
    let is_cleared = is_in_fleet
        && report
            .findings
            .iter()
            .all(|then| open.iter().all(|it| it.code != then.code));
    Ok((report, card, is_cleared))
}

async fn bundle(session: &mut Session, arguments: &Bundle) -> Result<u8> {
    let mut bug_report = arguments
        .bug_report
        .as_deref()
        .map(read_bug_report)
        .transpose()?;
    let (mut life, _): (CardHistory, _) = session::joined(
        session
            .client
            .get_card_life(CardLifeRequest {
                card: arguments.card.clone(),
            })
            .await,
    )
    .await?;
    life.events
        .iter_mut()
        .filter(|it| it.kind == "job-failed")
        .for_each(|it| it.text.clear());
    let (report, card, is_cleared) = evidence(session, &life, arguments.run).await?;
    let node = ids::node_of(&life.device);
    let inventory = session
        .nodes(node.into())
        .await
        .ok()
        .and_then(|mut nodes| nodes.pop()?.inventory);

    let name = card
        .serial
        .as_ref()
        .unwrap_or(&life.uuid)
        .chars()
        .filter(|c| c.is_ascii_alphanumeric() || *c == '-')
        .take(60);
    let folder = format!("fleetctl-{}", name.collect::<String>());
    let path = arguments
        .output
        .clone()
        .unwrap_or(format!("{folder}.tar.gz").into());
    ensure!(
        !path.exists(),
        "{} exists: choose another with --output",
        path.display()
    );
    if bug_report.is_none() && !arguments.yes && io::stdin().is_terminal() {
        bug_report = ask_for_bug_report(node)?
            .as_deref()
            .map(read_bug_report)
            .transpose()?;
    }
    let has_bug_report = bug_report.is_some();
    let dossier = Dossier {
        life: &life,
        report: &report,
        card: &card,
        node: inventory.as_ref(),
        bug_report: bug_report.as_ref().map(|it| it.0),
        is_cleared,
    };
    let own = [
        ("README.md", dossier.cover()),
        ("report.html", fleet_report::html::report(&report)?),
        ("report.json", fleet_report::json(&report)?),
        ("history.json", fleet_report::json(&life)?),
        (
            "xid.txt",
            dossier
                .xid_lines()
                .into_iter()
                .map(|line| line + "\n")
                .collect(),
        ),
    ];
    let files: Vec<_> = own
        .into_iter()
        .map(|(name, text)| (name, text.into_bytes()))
        .chain(bug_report)
        .collect();
    pack(&path, &folder, &files).with_context(|| format!("cannot write {}", path.display()))?;

    let missing = format!(
        "It lacks NVIDIA's own report: run `{BUG_REPORT}` on {node}, and pass that file as --bug-report."
    );
    let remarks = [
        report.simulated.then_some(fleet_report::SIMULATED),
        dossier.doubt(),
        (!has_bug_report).then_some(&*missing),
    ];
    let saved = format!(
        "Saved {}. It names hosts and programs, so read it before you send it.",
        path.display()
    );
    let lines = [&*saved]
        .into_iter()
        .chain(remarks.into_iter().flatten())
        .chain([LAST_WORD]);
    let value = json!({"file": path.to_string_lossy(), "uuid": life.uuid, "simulated": report.simulated, "has_bug_report": has_bug_report, "doubt": dossier.doubt()});
    print(
        &arguments.client,
        lines.map(|line| printable(line) + "\n").collect(),
        &value,
    )
}

pub async fn run(arguments: Bundle) -> Result<u8> {
    Session::with(&arguments.client, Need::Agent, async |session| {
        bundle(session, &arguments).await
    })
    .await
}
