//! Reads the tables from a database's own catalogue, so that no list of them can fall behind.

use std::collections::BTreeSet;

use sqlx::{AnyConnection, query_as, query_scalar};

use super::{Result, refusal};

/// The types of column that both databases hold alike.
#[derive(Clone, Copy)]
pub enum Type {
    Integer,
    Float,
    Text,
    Bytes,
}

pub struct Column {
    pub name: String,
    pub kind: Type,
}

pub struct Table {
    pub name: String,
    pub columns: Vec<Column>,
    /// The other tables that its foreign keys lead to.
    parents: Vec<String>,
}

impl Table {
    pub fn quoted_name(&self) -> String {
        quoted(&self.name)
    }

    /// The columns' names, quoted and with commas between.
    pub fn column_list(&self) -> String {
        let names: Vec<_> = self
            .columns
            .iter()
            .map(|column| quoted(&column.name))
            .collect();
        names.join(",")
    }

    pub fn select_all(&self) -> String {
        format!("SELECT {} FROM {}", self.column_list(), self.quoted_name())
    }
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// The tables of an SQLite database, each after those that it refers to.
pub async fn in_order_of_filling(sqlite: &mut AnyConnection) -> Result<Vec<Table>> {
    let all = "SELECT name FROM sqlite_master
        WHERE type = 'table' AND substr(name, 1, 7) != 'sqlite_' ORDER BY name";
    let names: Vec<String> = query_scalar(all).fetch_all(&mut *sqlite).await?;
    let mut waiting = Vec::new();
    for name in names {
        waiting.push(describe(sqlite, name).await?);
    }

    let mut ordered: Vec<Table> = Vec::new();
    while !waiting.is_empty() {
        let is_waiting = |name: &String| waiting.iter().any(|table: &Table| table.name == *name);
        let ready = waiting
            .iter()
            .position(|table| !table.parents.iter().any(is_waiting));
        // Tables that refer to each other have no good order, and PostgreSQL will say so.
        ordered.push(waiting.remove(ready.unwrap_or(0)));
    }
    Ok(ordered)
}

async fn describe(sqlite: &mut AnyConnection, name: String) -> Result<Table> {
    let declared: Vec<(String, String)> =
        query_as("SELECT name, upper(type) FROM pragma_table_info($1) ORDER BY cid")
            .bind(name.clone())
            .fetch_all(&mut *sqlite)
            .await?;
    let mut columns = Vec::new();
    for (column, type_name) in declared {
        let kind = match type_name.as_str() {
            "BIGINT" | "INTEGER" => Type::Integer,
            "DOUBLE PRECISION" => Type::Float,
            "TEXT" => Type::Text,
            "BLOB" => Type::Bytes,
            _ => {
                return Err(refusal(format!(
                    "the table {name:?} has a column of type {type_name:?}, which fleetctl never \
                     makes. Drop the table from a backup, and copy that"
                )));
            }
        };
        columns.push(Column { name: column, kind });
    }
    let parents = r#"SELECT "table" FROM pragma_foreign_key_list($1) WHERE "table" != $1"#;
    let parents = query_scalar(parents)
        .bind(name.clone())
        .fetch_all(sqlite)
        .await?;
    Ok(Table {
        name,
        columns,
        parents,
    })
}

/// The tables in the PostgreSQL schema where a coordinator would make its own.
pub async fn names_in_postgres(postgres: &mut AnyConnection) -> Result<BTreeSet<String>> {
    let all = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()";
    let names: Vec<String> = query_scalar(all).fetch_all(postgres).await?;
    Ok(names.into_iter().collect())
}
