//! `fleetctl bundle`: packs one card's evidence into an archive, for a return request.
//! `fleet_diagnosis::return_request` decides what that evidence is.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use fleet_diagnosis::DeviceKind;
use fleet_diagnosis::return_request::{CardRecord, ReturnEvidence};
use fleet_platform::folders::draft_beside;
use fleet_proto::{Inventory, ids};
use fleet_report::bundle::{BUG_REPORT, DISCLAIMER, ReturnRequest};
use serde_json::json;
use tonic::{Code, Status};

use crate::cli::{Format, Query, parse};
use crate::client::{Need, Session};
use crate::output;

const MAX_BUG_REPORT_BYTES: u64 = 1 << 30;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// How much of a serial number or a UUID goes into the archive's name.
const MAX_NAME_CHARS: usize = 60;

/// What `fleetctl bundle` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The GPU: an id such as n01/gpu0, a serial number, a UUID or the start of a UUID. Or a
    /// network port, such as n01/mlx5_0
    #[arg(value_name = "DEVICE")]
    card: String,
    /// The run to take the evidence from [default: the run of its most serious open finding]
    #[arg(long, value_parser = parse::run_id)]
    run: Option<u64>,
    /// The file that nvidia-bug-report.sh wrote on the GPU's node
    #[arg(long, value_name = "FILE")]
    bug_report: Option<PathBuf>,
    /// The archive to write. It must not exist yet [default: fleetctl-SERIAL.tar.gz]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Do not ask for a missing --bug-report
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    query: Query,
}

/// One file in the archive.
struct Entry {
    name: &'static str,
    bytes: Vec<u8>,
}

impl Entry {
    fn text(name: &'static str, text: String) -> Self {
        let bytes = text.into_bytes();
        Self { name, bytes }
    }
}

/// Writes the archive, and says what it lacks.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut bug_report = match &arguments.bug_report {
        Some(path) => Some(read_bug_report(path)?),
        None => None,
    };
    let connection = &arguments.query.connection;
    let (evidence, inventory) = Session::with(connection, Need::Agent, async |session| {
        let evidence = fetch_evidence(session, &arguments.card, arguments.run).await?;
        let inventory = fetch_inventory(session, ids::node_of(&evidence.history.device)).await;
        Ok((evidence, inventory))
    })
    .await?;
    let node = ids::node_of(&evidence.history.device);

    let folder = folder_name(&evidence);
    let default_path = PathBuf::from(format!("{folder}.tar.gz"));
    let path = arguments.output.unwrap_or(default_path);
    ensure!(
        !path.exists(),
        "{} exists: choose another with --output",
        path.display()
    );
    let is_gpu = evidence.card.kind == DeviceKind::Gpu;
    if is_gpu && bug_report.is_none() && !arguments.yes && io::stdin().is_terminal() {
        bug_report = ask_for_bug_report(node)?;
    }
    let request = ReturnRequest {
        history: &evidence.history,
        report: &evidence.report,
        card: &evidence.card,
        node: inventory.as_ref(),
        bug_report: bug_report.as_ref().map(|entry| entry.name),
        is_cleared: evidence.is_cleared,
    };
    let mut entries = own_entries(&request, &evidence)?;
    entries.extend(bug_report);
    pack(&path, &folder, &entries).with_context(|| format!("cannot write {}", path.display()))?;
    print_summary(&path, &request, &evidence, arguments.query.format)?;
    Ok(ExitCode::SUCCESS)
}

async fn fetch_evidence(
    session: &mut Session,
    card: &str,
    chosen_run: Option<u64>,
) -> Result<ReturnEvidence> {
    let history = session.card_history(card).await?.parsed;
    let device = history.device.clone();
    let record = CardRecord::new(history, session.fleet_state("all").await?.parsed);
    let mut run_report = None;
    if let Some(run) = chosen_run.or(record.best_run()) {
        match session.report(run).await {
            Ok(report) => run_report = Some(report.parsed),
            // An old run may have been deleted. Its open findings are still in the fleet's state.
            Err(error) if chosen_run.is_none() && is_not_found(&error) => {}
            Err(error) => return Err(error),
        }
    }
    record
        .into_evidence(run_report)
        .with_context(|| format!("{device} was not in that run; `fleetctl history` lists its runs"))
}

fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(Status::code) == Some(Code::NotFound)
}

/// The node as it is now. It may have been forgotten since the card was in it.
async fn fetch_inventory(session: &mut Session, node: &str) -> Option<Inventory> {
    session.nodes(node).await.ok()?.pop()?.inventory
}

/// The archive's one folder, named after the card. GeForce cards have no serial number, and a port
/// has only its id.
fn folder_name(evidence: &ReturnEvidence) -> String {
    let card = &evidence.card;
    let name = match &card.serial {
        Some(serial) => serial.clone(),
        None if card.kind == DeviceKind::Port => card.id.replace(['/', '_', ':'], "-"),
        None => evidence.history.uuid.clone(),
    };
    let name: String = name
        .chars()
        .filter(|&c| c.is_ascii_alphanumeric() || c == '-')
        .take(MAX_NAME_CHARS)
        .collect();
    format!("fleetctl-{name}")
}

fn ask_for_bug_report(node: &str) -> Result<Option<Entry>> {
    output::say(&format!(
        "A vendor will ask for the file that `{BUG_REPORT}` writes on {node}."
    ));
    let path = output::ask("Give that file's path, or press Enter to go on without it: ")?;
    if path.is_empty() {
        return Ok(None);
    }
    Ok(Some(read_bug_report(Path::new(&path))?))
}

fn read_bug_report(path: &Path) -> Result<Entry> {
    let bytes = read_bounded(path).with_context(|| format!("cannot use {}", path.display()))?;
    let name = if bytes.starts_with(&GZIP_MAGIC) {
        "nvidia-bug-report.log.gz"
    } else {
        "nvidia-bug-report.log"
    };
    Ok(Entry { name, bytes })
}

fn read_bounded(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    ensure!(
        file.metadata()?.len() <= MAX_BUG_REPORT_BYTES,
        "it is larger than 1 GiB"
    );
    let mut bytes = Vec::new();
    file.take(MAX_BUG_REPORT_BYTES).read_to_end(&mut bytes)?;
    ensure!(!bytes.is_empty(), "it is empty");
    Ok(bytes)
}

fn own_entries(request: &ReturnRequest<'_>, evidence: &ReturnEvidence) -> Result<Vec<Entry>> {
    let xid_lines = request.xid_lines().into_iter().map(|line| line + "\n");
    let mut entries = vec![
        Entry::text("README.md", request.cover()),
        Entry::text("report.html", fleet_report::html::report(&evidence.report)?),
        Entry::text("report.json", fleet_report::json(&evidence.report)?),
        Entry::text("history.json", fleet_report::json(&evidence.history)?),
    ];
    if !request.is_of_port() {
        entries.push(Entry::text("xid.txt", xid_lines.collect()));
    }
    Ok(entries)
}

fn pack(path: &Path, folder: &str, entries: &[Entry]) -> io::Result<()> {
    let compressed = GzEncoder::new(draft_beside(path)?, Compression::default());
    let mut archive = tar::Builder::new(compressed);
    for Entry { name, bytes } in entries {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(fleet_platform::unix_ms() / 1000);
        archive.append_data(&mut header, format!("{folder}/{name}"), bytes.as_slice())?;
    }
    let draft = archive.into_inner()?.finish()?;
    draft.persist_noclobber(path)?;
    Ok(())
}

fn print_summary(
    path: &Path,
    request: &ReturnRequest<'_>,
    evidence: &ReturnEvidence,
    format: Format,
) -> Result<()> {
    let mut lines = vec![format!(
        "Saved {}. It names hosts and programs, so read it before you send it.",
        path.display()
    )];
    if evidence.report.simulated {
        lines.push(fleet_report::SIMULATED.into());
    }
    lines.extend(request.doubt().map(String::from));
    if request.bug_report.is_none() && !request.is_of_port() {
        let node = ids::node_of(&evidence.history.device);
        lines.push(format!(
            "It lacks NVIDIA's own report: run `{BUG_REPORT}` on {node}, and pass that file as \
             --bug-report."
        ));
    }
    lines.push(DISCLAIMER.into());
    let json = json!({
        "file": path.to_string_lossy(),
        "uuid": evidence.history.uuid,
        "simulated": evidence.report.simulated,
        "has_bug_report": request.bug_report.is_some(),
        "doubt": request.doubt(),
    });
    output::answer(format, &output::lines(lines), &json)
}
