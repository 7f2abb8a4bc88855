//! How the tables were read: which column served as what, and which rows were skipped.

use fleet_diagnosis::TableReading;
use fleet_proto::text::count;

use crate::wording::first_few;

const MOST_FILES_NAMED: usize = 2;
const MOST_COLUMNS_NAMED: usize = 20;

/// One fact about the reading, with the label that it goes under.
pub(crate) type Line = (&'static str, String);

/// The lines about these files. Of layouts and of skipped rows there are `most_of_each` at most.
pub(crate) fn lines(tables: &[TableReading], most_of_each: usize) -> Vec<Line> {
    let mut lines = column_lines(tables, most_of_each);
    lines.extend(skipped_lines(tables, most_of_each));
    lines
}

fn has_same_columns(left: &TableReading, right: &TableReading) -> bool {
    left.roles == right.roles && left.factors == right.factors && left.unused == right.unused
}

/// Files with the same columns, as a month of daily dumps has, are told of once.
fn column_lines(tables: &[TableReading], most_layouts: usize) -> Vec<Line> {
    let mut lines = Vec::new();
    let mut untold: Vec<&TableReading> = tables.iter().collect();
    for _ in 0..most_layouts {
        let Some(&first) = untold.first() else { break };
        let alike = untold.extract_if(.., |table| has_same_columns(first, table));
        let names: Vec<&str> = alike.map(|table| table.name.as_str()).collect();
        if names.len() < tables.len() {
            lines.push(("Read", first_few(&names, MOST_FILES_NAMED)));
        }
        lines.extend(layout_lines(first));
    }
    if let Some(more) = super::left_out(untold.len(), 0) {
        lines.push(("Read", more));
    }
    lines
}

fn layout_lines(table: &TableReading) -> Vec<Line> {
    let roles: Vec<String> = table.roles.iter().map(column_in_role).collect();
    let lists = [
        ("Columns", &roles),
        ("Factors", &table.factors),
        ("Not used", &table.unused),
    ];
    lists
        .into_iter()
        .filter(|(_, columns)| !columns.is_empty())
        .map(|(label, columns)| (label, first_few(columns, MOST_COLUMNS_NAMED)))
        .collect()
}

/// "NodeList as node", or only the heading where it is the name of its role.
fn column_in_role((role, heading): (&String, &String)) -> String {
    if heading.eq_ignore_ascii_case(role) {
        heading.clone()
    } else {
        format!("{heading} as {}", role.replace('_', " "))
    }
}

/// The largest losses come first, so that those left out matter least.
fn skipped_lines(tables: &[TableReading], most_lines: usize) -> Vec<Line> {
    let mut losses = Vec::new();
    for table in tables {
        losses.extend(table.skipped.iter().map(|skipped| (&table.name, skipped)));
    }
    losses.sort_by_key(|(_, skipped)| std::cmp::Reverse(skipped.rows));

    let mut lines = Vec::new();
    for (file, skipped) in losses.iter().take(most_lines) {
        let rows = count(skipped.rows, "row");
        let mut place = match skipped.rows {
            1 => format!("at line {}", skipped.first_line),
            _ => format!("the first at line {}", skipped.first_line),
        };
        if tables.len() > 1 {
            place += &format!(" of {file}");
        }
        lines.push(("Skipped", format!("{rows}, {place}: {}", skipped.reason)));
    }
    if losses.len() > most_lines {
        let others = losses[most_lines..].iter().map(|(_, skipped)| skipped.rows);
        let rows = count(others.fold(0, u64::saturating_add), "more row");
        lines.push(("Skipped", format!("{rows}, which the JSON report lists")));
    }
    lines
}
