//! `fleetctl triage` and `fleetctl explain`.

use std::fs::File;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fleet_logs::Signatures;
use fleet_proto::log::Problem;
use fleet_proto::{HistoryRequest, Log, NodeHistory, Selection, tables};
use fleet_report::Style;
use tonic::Status;

use crate::cli::{Explain, Format, Triage};
use crate::outputs::Outputs;
use crate::services::this_machine;
use crate::{output, rules, session};

const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 32;
/// Past this many clues in all, a file keeps only its first few, which bounds the memory.
const MANY_CLUES: usize = 20_000;
const FEW_CLUES: usize = 4;

pub async fn run(arguments: Triage) -> Result<u8> {
    let outputs = Outputs::open(&arguments.views)?;
    let (own, meanings) = rules::load(&arguments.rules)?;
    let signatures = Signatures::new(own).map_err(|why| anyhow!("--rules: {why}"))?;
    let mut paths = arguments.files.clone();
    if paths.is_empty() && arguments.nodes.is_none() {
        if std::io::stdin().is_terminal() {
            bail!(Status::invalid_argument(
                "give some files or folders, pipe a log in, or pass --nodes"
            ));
        }
        paths.push("-".into());
    }
    let period_ms = crate::cli::milliseconds(arguments.since);
    let since_ms = fleet_platform::unix_ms().saturating_sub(period_ms);
    let histories = match &arguments.nodes {
        Some(nodes) => {
            histories(
                &arguments,
                HistoryRequest {
                    nodes: nodes.clone(),
                    period_ms,
                },
                &signatures,
            )
            .await?
        }
        None => Vec::new(),
    };
    let report = fleet_diagnosis::triage(
        &meanings,
        read_all(&paths, &signatures)?,
        &histories,
        since_ms,
    );
    outputs.report(&report, &report)
}

async fn histories(
    arguments: &Triage,
    request: HistoryRequest,
    signatures: &Signatures,
) -> Result<Vec<NodeHistory>> {
    if arguments.remote.coordinator.is_none() {
        let config = fleet_agent::Config {
            kernel_log: arguments.kernel_log.clone(),
            ..this_machine()?
        };
        let node = &config.node;
        let selected = request
            .nodes
            .parse::<Selection>()
            .is_ok_and(|selection| selection.admits(node, &Default::default()));
        ensure!(
            selected,
            "no coordinator is configured, so the only node is this one, {node}: pass --coordinator, or --nodes all"
        );
        output::say("No coordinator is configured, so only this machine is read.");

        return Ok(vec![fleet_agent::look_back(&config, signatures).await]);
    }
    let mut whole: Vec<NodeHistory> = Vec::new();
    for piece in session::all(
        session::connect(&arguments.remote)
            .await?
            .get_history(request)
            .await,
    )
    .await?
    {
        match whole
            .last_mut()
            .filter(|last| last.inventory == piece.inventory)
        {
            Some(last) => last.observations.extend(piece.observations),
            None => whole.push(piece),
        }
    }
    Ok(whole)
}

fn unreadable(path: &Path, why: impl ToString) -> Log {
    Log {
        name: path.display().to_string(),
        problem: Problem::Unreadable.into(),
        detail: why.to_string(),
        ..Log::default()
    }
}

fn read_all(paths: &[PathBuf], signatures: &Signatures) -> Result<Vec<Log>> {
    let mut found = Vec::new();
    for path in paths {
        if path == Path::new("-")
            || !std::fs::metadata(path)
                .with_context(|| format!("cannot find {}", path.display()))?
                .is_dir()
        {
            found.push(Ok(path.clone()));
        }
        // Within a folder, a pipe or a device would never end, and a link to a folder may lead back.
        let visible = |entry: &walkdir::DirEntry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        let entries = walkdir::WalkDir::new(path)
            .min_depth(1)
            .max_depth(MAX_DEPTH)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(visible);
        for entry in entries.take_while(|_| path.is_dir()) {
            match entry {
                Ok(entry) if entry.path().is_file() => found.push(Ok(entry.into_path())),
                Ok(entry) if entry.depth() == MAX_DEPTH => found.push(Err(unreadable(
                    entry.path(),
                    format!("it lies over {MAX_DEPTH} folders deep"),
                ))),
                Ok(_) => {}
                Err(error) => found.push(Err(unreadable(error.path().unwrap_or(path), &error))),
            }
            ensure!(
                found.len() <= MAX_FILES,
                "that is more than {MAX_FILES} files: name the job's own folder or files"
            );
        }
    }
    let mut clues = 0;
    let mut read = |path: PathBuf| {
        let mut log = match path.to_str() {
            Some("-") => fleet_logs::read("stdin", std::io::stdin().lock(), signatures),
            _ => File::open(&path).map_or_else(
                |error| unreadable(&path, error),
                |file| fleet_logs::read(&path.display().to_string(), file, signatures),
            ),
        };
        if clues > MANY_CLUES {
            log.clues.retain(|clue| clue.code != "context");
            log.clues
                .sort_by_key(|clue| (clue.code == "unknown-failure", !clue.about_node));
            log.clues.truncate(FEW_CLUES);
            log.clues.shrink_to_fit();
        }
        clues += log.clues.len();
        log
    };

    Ok(found
        .into_iter()
        .map(|path| path.map_or_else(|unread| unread, &mut read))
        .collect())
}

pub fn explain(arguments: Explain) -> Result<u8> {
    let meanings = rules::load(&arguments.rules)?.1;
    let query = arguments.what.join(" ");
    let codes = fleet_diagnosis::finding_codes(&meanings);
    let found = fleet_diagnosis::explain(&meanings, &query);
    if !query.is_empty() && found.is_empty() {
        ensure!(
            !query.contains(|c: char| c.is_ascii_digit()),
            "{query} is not in the catalogue of Xids and CUDA errors. That makes it unknown, and not harmless"
        );
        let names = codes
            .iter()
            .map(|finding| &*finding.code)
            .chain(tables::CUDA_ERRORS.iter().map(|error| &*error.name));
        bail!(
            "{query:?} is no Xid, CUDA error or finding code. The nearest is {}",
            crate::toml_file::nearest(&query, names)
        );
    }
    let found = if query.is_empty() { codes } else { found };
    output::print(&match arguments.format {
        Format::Text => fleet_report::lists::explanations_text(&found, Style::of_stdout()),
        Format::Json => fleet_report::json(&found)?,
    })?;
    Ok(0)
}
