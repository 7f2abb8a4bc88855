//! Writes a history as CSV, with Slurm's words in its cells.

use super::History;
use super::job::{Run, State};
use super::time::{END, iso_time};

/// Which columns a table has.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Columns {
    /// `run,job,user,node,gpu,start,end,outcome,exit_code`, and in one scenario `partition`.
    All,
    NoUser,
    NoGpu,
    /// No `end`.
    OnlyStart,
    NoTimes,
    NoUserOrTimes,
}

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
enum Column {
    Run,
    Job,
    User,
    Node,
    Gpu,
    Start,
    End,
    Outcome,
    ExitCode,
    Partition,
}

impl Columns {
    fn dropped(self) -> &'static [Column] {
        match self {
            Self::All => &[],
            Self::NoUser => &[Column::User],
            Self::NoGpu => &[Column::Gpu],
            Self::OnlyStart => &[Column::End],
            Self::NoTimes => &[Column::Start, Column::End],
            Self::NoUserOrTimes => &[Column::User, Column::Start, Column::End],
        }
    }
}

/// The name of the node with this index.
pub fn node_name(node: usize) -> String {
    format!("n{:03}", node + 1)
}

pub fn write(history: &History, wanted: Columns) -> String {
    let mut columns = <Column as strum::VariantArray>::VARIANTS.to_vec();
    columns.retain(|column| !wanted.dropped().contains(column));
    if history.debug_partition_from.is_none() {
        columns.retain(|&column| column != Column::Partition);
    }
    let headings: Vec<&str> = columns.iter().map(Into::into).collect();
    let mut text = headings.join(",");
    for run in &history.runs {
        let mut separator = '\n';
        for &column in &columns {
            text.push(separator);
            separator = ',';
            let cell = cell(history, run, column);
            if cell.contains(',') {
                text.extend(["\"", &cell, "\""]);
            } else {
                text.push_str(&cell);
            }
        }
    }
    text.push('\n');
    text
}

fn cell(history: &History, run: &Run, column: Column) -> String {
    let allocation = &run.allocation;
    let is_running = run.end > END;
    match column {
        Column::Run => match run.id.task {
            Some(task) => format!("{}_{task}", run.id.number),
            None => run.id.number.to_string(),
        },
        Column::Job => history.job_names[run.name].clone(),
        Column::User => format!("u{:02}", run.user),
        Column::Node => hostlist(&allocation.nodes),
        Column::Gpu => {
            let cards: Vec<_> = allocation.cards.iter().map(usize::to_string).collect();
            cards.join(",")
        }
        Column::Start => iso_time(allocation.start),
        Column::End if is_running => "Unknown".into(),
        Column::End => iso_time(run.end),
        Column::Outcome if is_running => "RUNNING".into(),
        Column::Outcome => state_name(run.state).into(),
        Column::ExitCode if is_running => "0:0".into(),
        Column::ExitCode => exit_code(run.state).into(),
        Column::Partition => match history.debug_partition_from {
            Some(first) if allocation.nodes[0] >= first => "debug".into(),
            _ => "batch".into(),
        },
    }
}

fn hostlist(nodes: &[usize]) -> String {
    match nodes {
        [node] => node_name(*node),
        _ => fleet_proto::hostlist::fold(nodes.iter().copied().map(node_name)),
    }
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Completed => "COMPLETED",
        State::Failed(_) => "FAILED",
        State::NodeFail => "NODE_FAIL",
        State::Timeout => "TIMEOUT",
        State::Cancelled => "CANCELLED",
        State::Preempted => "PREEMPTED",
        State::OutOfMemory => "OUT_OF_MEMORY",
    }
}

fn exit_code(state: State) -> &'static str {
    match state {
        State::Failed(code) => code,
        State::OutOfMemory => "0:125",
        _ => "0:0",
    }
}
