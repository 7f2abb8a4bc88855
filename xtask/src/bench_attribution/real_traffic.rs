//! Plants a bad node in the accounting of real clusters, and counts how often `analyze` finds it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::read_to_string;
use std::path::Path;

use anyhow::{Context, Result};
use fastrand::Rng;
use fleet_logs::Signatures;
use fleet_proto::hostlist;

use super::engine::{analyze, column};
use super::seeded::blamed;
use super::sweep::{print_misses, sweep};
use super::verdict::{self, Verdict};

/// The tables are kept beside the repository, and a plain clone has none.
const FOLDER: &str = "../shared/outcomes-real";
const TABLE_FILE: &str = "outcomes.csv.gz";
const SACCT_HEADER_START: &str = "JobID|";
/// How many of a node's completed runs are made to fail, in turn.
const PERCENTAGES: [usize; 4] = [10, 25, 50, 90];
/// A node with fewer completed runs is not tried.
const FEWEST_COMPLETED_RUNS: usize = 20;
/// A node is shared if so many users ran on it. With fewer, its fault may pass for a user's.
const USERS_OF_A_SHARED_NODE: usize = 3;

/// One of sacct's tables.
struct Table {
    name: String,
    header: csv::StringRecord,
    rows: Vec<csv::StringRecord>,
}

/// A node that can be made bad.
struct Target<'a> {
    table: &'a Table,
    node: String,
    is_shared: bool,
    /// The rows of its completed runs, in the order in which they are made to fail.
    completed: Vec<usize>,
}

pub fn run(signatures: &Signatures) -> Result<()> {
    let folder = crate::workspace_root().join(FOLDER);
    let tables = read_tables(&folder)?;
    if tables.is_empty() {
        println!("\nSkipped: no node is planted in real traffic, as {FOLDER} has no sacct table.");
        return Ok(());
    }
    println!("\nIn real traffic, with nothing planted:");
    let mut targets = Vec::new();
    for table in &tables {
        let report = analyze(&table.with_failures(&[])?, signatures)?;
        println!(
            "  {}: {} runs, {} nodes or cards blamed",
            table.name,
            table.rows.len(),
            blamed(&report).len()
        );
        targets.extend(table.targets()?);
    }
    let (shared, others): (Vec<_>, _) = targets.into_iter().partition(|target| target.is_shared);
    let who = format!("at least {USERS_OF_A_SHARED_NODE} users");
    plant_on_each(&shared, &who, signatures)?;
    plant_on_each(&others, "fewer users", signatures)
}

fn plant_on_each(targets: &[Target<'_>], who: &str, signatures: &Signatures) -> Result<()> {
    println!(
        "Of {} nodes with at least {FEWEST_COMPLETED_RUNS} completed runs that {who} ran on, each \
         made to fail a share of those runs:",
        targets.len()
    );
    verdict::print_heading();
    let mut wrongly_blamed = Vec::new();
    for percentage in PERCENTAGES {
        let verdicts = sweep(targets, |target| target.verdict(percentage, signatures))?;
        verdict::print_counts(&format!("{percentage}%"), &verdicts);
        for (target, verdict) in targets.iter().zip(verdicts) {
            if verdict == Verdict::SoundBlamed {
                let table = &target.table.name;
                wrongly_blamed.push(format!("{} of {table} at {percentage}%", target.node));
            }
        }
    }
    print_misses("Another node was blamed", wrongly_blamed.into_iter());
    Ok(())
}

/// The sacct tables in the folder's subfolders, by name.
fn read_tables(folder: &Path) -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    if !folder.is_dir() {
        return Ok(tables);
    }
    for entry in folder.read_dir()? {
        let entry = entry?;
        let path = entry.path().join(TABLE_FILE);
        if path.is_file() {
            let name = entry.file_name().display().to_string();
            let table = Table::read(name, &path);
            tables.extend(table.with_context(|| format!("cannot read {}", path.display()))?);
        }
    }
    tables.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(tables)
}

impl Table {
    /// Gives `None` if the file is not sacct's.
    fn read(name: String, path: &Path) -> Result<Option<Self>> {
        let unpacked = fleet_logs::text_of(Box::new(File::open(path)?))?;
        let text = read_to_string(unpacked.context("it is not text")?)?;
        if !text.starts_with(SACCT_HEADER_START) {
            return Ok(None);
        }
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(b'|')
            .quoting(false)
            .from_reader(text.as_bytes());
        Ok(Some(Self {
            name,
            header: reader.headers()?.clone(),
            rows: reader.records().collect::<Result<_, _>>()?,
        }))
    }

    /// The nodes with enough completed runs.
    fn targets(&self) -> Result<Vec<Target<'_>>> {
        let nodes = column(&self.header, "NodeList")?;
        let user = column(&self.header, "User")?;
        let state = column(&self.header, "State")?;
        let mut rows_of_node = BTreeMap::<_, Vec<_>>::new();
        for (number, row) in self.rows.iter().enumerate() {
            for node in hostlist::expand(&row[nodes]).unwrap_or_default() {
                rows_of_node.entry(node).or_default().push(number);
            }
        }
        let mut random = Rng::with_seed(0);
        let mut targets = Vec::new();
        for (node, mut rows) in rows_of_node {
            let users: BTreeSet<_> = rows.iter().map(|&row| &self.rows[row][user]).collect();
            rows.retain(|&row| &self.rows[row][state] == "COMPLETED");
            random.shuffle(&mut rows);
            if rows.len() >= FEWEST_COMPLETED_RUNS {
                targets.push(Target {
                    table: self,
                    node,
                    is_shared: users.len() >= USERS_OF_A_SHARED_NODE,
                    completed: rows,
                });
            }
        }
        Ok(targets)
    }

    /// The table's text, in which these rows have failed. Their times stay as they were.
    fn with_failures(&self, failed: &[usize]) -> Result<String> {
        let state = column(&self.header, "State")?;
        let exit_code = column(&self.header, "ExitCode")?;
        let mut rows: Vec<Vec<_>> = self.rows.iter().map(Vec::from_iter).collect();
        for &row in failed {
            rows[row][state] = "FAILED";
            rows[row][exit_code] = "1:0";
        }
        rows.insert(0, Vec::from_iter(&self.header));
        Ok(rows.iter().map(|cells| cells.join("|") + "\n").collect())
    }
}

impl Target<'_> {
    fn verdict(&self, percentage: usize, signatures: &Signatures) -> Result<Verdict> {
        let failures = (self.completed.len() * percentage).div_ceil(100);
        let text = self.table.with_failures(&self.completed[..failures])?;
        let report = analyze(&text, signatures)?;
        Ok(Verdict::of(&report, std::slice::from_ref(&self.node)))
    }
}
