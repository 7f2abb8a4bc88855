//! Reads JSON: an object on each line, or an array of objects, alone or inside one object.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result};
use foldhash::HashMap;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Deserializer, Map, Value};

use super::bare_words::QuotedWords;
use super::sacct_json;
use crate::cells::column_name;
use crate::sheet::Sheet;
use crate::skips::Reason;

/// The keys under which an object may hold the array of runs.
const ARRAY_KEYS: [&str; 7] = [
    "jobs", "runs", "data", "rows", "records", "items", "results",
];
/// The most text of one run in an array. sacct lists every step of a job inside it.
const MAX_ITEM_BYTES: usize = 64 << 20;

/// Whether a file that starts with `head` is a JSON document, and not one object to a line.
pub(super) fn is_document(head: &[u8]) -> bool {
    let head = head.trim_ascii_start();
    if let Some(items) = head.strip_prefix(b"[") {
        return matches!(items.trim_ascii_start().first(), Some(b'{' | b']'));
    }
    if !head.starts_with(b"{") {
        return false;
    }
    let lines = head.split(|&byte| byte == b'\n' || byte == b'\r');
    let mut lines = lines.filter(|line| !line.is_empty());
    match serde_json::from_slice::<Map<String, Value>>(lines.next().unwrap_or_default()) {
        Ok(object) => ARRAY_KEYS.iter().any(|key| {
            let items = object.get(*key).and_then(Value::as_array);
            items.is_some_and(|items| items.first().is_some_and(Value::is_object))
        }),
        // A broken first line is only an odd row, if an object starts the next one.
        Err(error) => error.is_eof() && !lines.next().is_some_and(|line| line.starts_with(b"{")),
    }
}

/// Reads an object from each line.
pub(super) fn read_lines(text: impl BufRead, first_line: u64) -> Result<Sheet> {
    let mut objects = Objects::default();
    for (number, line) in (first_line..).zip(text.split(b'\n')) {
        let line = line?;
        if !line.trim_ascii().is_empty() {
            objects.add(number, value_of_line(&line).unwrap_or_default())?;
        }
    }
    Ok(objects.sheet)
}

fn value_of_line(line: &[u8]) -> serde_json::Result<Value> {
    let line = line.trim_ascii_end();
    let line = line.strip_suffix(b",").unwrap_or(line);
    serde_json::from_slice(line).or_else(|_| serde_json::from_reader(QuotedWords::new(line)))
}

/// Reads one or more JSON documents, and holds only one run's object at a time.
pub(super) fn read_document(text: impl BufRead) -> Result<Sheet> {
    let allowance = Cell::new(MAX_ITEM_BYTES);
    let mut items = Items {
        objects: Objects::default(),
        count: 0,
        allowance: &allowance,
    };
    items.objects.sheet.counts_items = true;
    let mut parser = Deserializer::from_reader(BufReader::new(Rationed {
        text: QuotedWords::new(text),
        allowance: &allowance,
    }));
    // `end` fails as long as more than white space is left.
    while parser.end().is_err() {
        let document = Runs {
            items: &mut items,
            is_outermost: true,
        };
        let read = document.deserialize(&mut parser);
        read.context("its JSON cannot be read")?;
    }
    Ok(items.objects.sheet)
}

/// Puts objects into a sheet, with a column for each key that any of them has.
#[derive(Default)]
struct Objects {
    sheet: Sheet,
    column_of_key: HashMap<String, usize>,
}

impl Objects {
    fn add(&mut self, line: u64, value: Value) -> Result<()> {
        let Value::Object(object) = value else {
            self.sheet.skips.add(Reason::NotAnObject, line, "");
            return Ok(());
        };
        self.sheet.start_row(line)?;
        if sacct_json::is_job(&object) {
            let cells = sacct_json::cells(&Value::Object(object));
            return cells.iter().try_for_each(|(key, cell)| self.set(key, cell));
        }
        let mut pairs = object.iter();
        pairs.try_for_each(|(key, value)| match value {
            Value::String(text) => self.set(key, text),
            other => self.set(key, &as_cell(other)),
        })
    }

    fn set(&mut self, key: &str, cell: &str) -> Result<()> {
        if let Some(&column) = self.column_of_key.get(key) {
            return self.sheet.set(column, cell);
        }
        let column = match self.sheet.position(&column_name(key)) {
            Some(column) => column,
            None => self.sheet.add_column(key)?,
        };
        self.column_of_key.insert(key.into(), column);
        self.sheet.set(column, cell)
    }
}

/// A JSON value as a CSV file would have it.
pub(super) fn as_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

/// A stream that fails once it has given as many bytes as its allowance, which each item renews.
struct Rationed<'a, R> {
    text: R,
    allowance: &'a Cell<usize>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.text.read(buffer)?;
        let left = self.allowance.get().checked_sub(bytes);
        self.allowance.set(left.unwrap_or(0));
        left.map(|_| bytes)
            .ok_or_else(|| io::Error::other("one of its items has over 64 MiB"))
    }
}

/// The items of a document so far.
struct Items<'a> {
    objects: Objects,
    count: u64,
    allowance: &'a Cell<usize>,
}

impl Items<'_> {
    fn add<E: de::Error>(&mut self, item: Value) -> Result<(), E> {
        self.count += 1;
        self.allowance.set(MAX_ITEM_BYTES);
        self.objects.add(self.count, item).map_err(E::custom)
    }
}

/// Takes the runs out of an array, or out of an object that is one run or holds the array.
struct Runs<'a, 'b> {
    items: &'a mut Items<'b>,
    is_outermost: bool,
}

impl<'de> DeserializeSeed<'de> for Runs<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Runs<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array with an object for each run")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        while let Some(item) = array.next_element()? {
            self.items.add(item)?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        if !self.is_outermost {
            return Err(de::Error::invalid_type(de::Unexpected::Map, &self));
        }
        let mut run = Map::new();
        while let Some(key) = object.next_key::<String>()? {
            if ARRAY_KEYS.contains(&key.as_str()) {
                object.next_value_seed(Runs {
                    items: self.items,
                    is_outermost: false,
                })?;
                while object.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
                return Ok(());
            }
            run.insert(key, object.next_value()?);
        }
        self.items.add(Value::Object(run))
    }
}
