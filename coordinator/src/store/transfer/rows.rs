//! Rows of any table on their way to PostgreSQL, and the checksum that shows that they arrived.

use ring::digest::{Context, SHA256};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row, query};

use super::Result;
use super::tables::{Table, Type};

/// A statement carries up to this many rows, and about this many bytes. That bounds the memory.
const MOST_ROWS: usize = 256;
const MOST_BYTES: usize = 4 << 20;

/// One value. `None` is NULL, which PostgreSQL needs to know the type of.
pub enum Cell {
    Integer(Option<i64>),
    Float(Option<f64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

impl Cell {
    /// Calls `read` with the value's bytes, or with `None` for NULL.
    fn with_bytes<T>(&self, read: impl FnOnce(Option<&[u8]>) -> T) -> T {
        match self {
            Self::Integer(Some(number)) => read(Some(&number.to_le_bytes())),
            Self::Float(Some(number)) => read(Some(&number.to_le_bytes())),
            Self::Text(Some(text)) => read(Some(text.as_bytes())),
            Self::Bytes(Some(bytes)) => read(Some(bytes)),
            _ => read(None),
        }
    }
}

pub fn cells_of(row: &AnyRow, table: &Table) -> Result<Vec<Cell>> {
    let mut cells = Vec::new();
    for (index, column) in table.columns.iter().enumerate() {
        cells.push(match column.kind {
            Type::Integer => Cell::Integer(row.try_get(index)?),
            Type::Float => Cell::Float(row.try_get(index)?),
            Type::Text => Cell::Text(row.try_get(index)?),
            Type::Bytes => Cell::Bytes(row.try_get(index)?),
        });
    }
    Ok(cells)
}

/// The count of some rows, and the sum of their digests. Their order does not matter, since the two
/// databases sort text differently.
#[derive(Debug, Default, PartialEq)]
pub struct Checksum {
    pub rows: u64,
    sum: u128,
}

impl Checksum {
    pub fn add(&mut self, row: &[Cell]) {
        let mut digest = Context::new(&SHA256);
        for cell in row {
            cell.with_bytes(|bytes| {
                // The length keeps neighbouring cells apart, and tells NULL from an empty value.
                let length = bytes.map_or(u64::MAX, |bytes| bytes.len() as u64);
                digest.update(&length.to_le_bytes());
                digest.update(bytes.unwrap_or_default());
            });
        }
        let digest = digest.finish();
        let first_half = digest.as_ref().first_chunk().copied().unwrap_or_default();
        self.sum = self.sum.wrapping_add(u128::from_le_bytes(first_half));
        self.rows += 1;
    }
}

/// The rows that wait for the next INSERT.
pub struct Batch<'a> {
    table: &'a Table,
    rows: Vec<Vec<Cell>>,
    bytes: usize,
}

impl<'a> Batch<'a> {
    pub fn new(table: &'a Table) -> Self {
        Self {
            table,
            rows: Vec::new(),
            bytes: 0,
        }
    }

    pub fn add(&mut self, row: Vec<Cell>) {
        for cell in &row {
            self.bytes += cell.with_bytes(|bytes| bytes.map_or(0, <[u8]>::len));
        }
        self.rows.push(row);
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= MOST_ROWS || self.bytes >= MOST_BYTES
    }

    /// Inserts the rows, and is then empty.
    pub async fn send(&mut self, target: &mut AnyConnection) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let mut insert = query(AssertSqlSafe(self.statement()));
        for cell in self.rows.drain(..).flatten() {
            insert = match cell {
                Cell::Integer(number) => insert.bind(number),
                Cell::Float(number) => insert.bind(number),
                Cell::Text(text) => insert.bind(text),
                Cell::Bytes(bytes) => insert.bind(bytes),
            };
        }
        self.bytes = 0;
        insert.execute(target).await?;
        Ok(())
    }

    fn statement(&self) -> String {
        let width = self.table.columns.len();
        let mut rows = Vec::new();
        for row in 0..self.rows.len() {
            let numbers = (1..=width).map(|column| format!("${}", row * width + column));
            rows.push(format!("({})", numbers.collect::<Vec<_>>().join(",")));
        }
        format!(
            "INSERT INTO {} ({}) VALUES {}",
            self.table.quoted_name(),
            self.table.column_list(),
            rows.join(",")
        )
    }
}
