//! Outcomes as they were read: a row for each card of each run, with every distinct value kept once.

use std::collections::BTreeMap;

use fleet_proto::outcome::{Card, Result as RunResult};
use fleet_proto::{Outcome, ids};
use foldhash::{HashMap, HashMapExt};

/// The factor of a card's place in its box.
pub const SLOT: &str = "slot";
pub const ABSENT: u32 = u32::MAX;

#[derive(Default)]
pub struct Column {
    pub name: String,
    pub values: Vec<String>,
    /// For each row, up to the last that has one, the index of its value.
    cells: Vec<u32>,
    index: HashMap<String, u32>,
}

impl Column {
    pub fn cell(&self, row: usize) -> u32 {
        self.cells.get(row).copied().unwrap_or(ABSENT)
    }

    fn text(&self, row: usize) -> &str {
        self.values
            .get(self.cell(row) as usize)
            .map_or("", String::as_str)
    }

    fn set(&mut self, row: usize, text: &str) {
        let value = match self.index.get(text) {
            Some(&value) => value,
            None if text.is_empty() => ABSENT,
            None => {
                self.values.push(text.into());
                *self
                    .index
                    .entry(text.into())
                    .or_insert(self.values.len() as u32 - 1)
            }
        };
        self.cells.resize(row, ABSENT);
        self.cells.push(value);
    }
}

pub struct OutcomeTable {
    pub(super) columns: Vec<Column>,
    pub(super) run_of_row: Vec<u32>,
    pub(super) results: Vec<RunResult>,
    errors: BTreeMap<u32, String>,
}

impl Default for OutcomeTable {
    fn default() -> Self {
        let columns = ["job", "node", "device", "uuid"].map(|name| Column {
            name: name.into(),
            ..Column::default()
        });
        Self {
            columns: columns.into(),
            run_of_row: Vec::new(),
            results: Vec::new(),
            errors: BTreeMap::new(),
        }
    }
}

impl OutcomeTable {
    pub const JOB: usize = 0;
    pub const NODE: usize = 1;
    /// As `NODE/gpuN`.
    pub const DEVICE: usize = 2;
    pub const UUID: usize = 3;

    pub fn column(&mut self, name: &str) -> usize {
        self.columns
            .iter()
            .position(|column| column.name == name)
            .unwrap_or_else(|| {
                self.columns.push(Column {
                    name: name.into(),
                    ..Column::default()
                });
                self.columns.len() - 1
            })
    }

    pub fn rows(&self) -> usize {
        self.run_of_row.len()
    }

    pub fn runs(&self) -> usize {
        self.results.len()
    }

    pub fn add_run(&mut self) -> u32 {
        self.results.push(RunResult::NoEvidence);
        self.results.len() as u32 - 1
    }

    /// Where the rows of a run differ, the most telling result holds.
    pub fn add_row(&mut self, run: u32, result: RunResult, error: &str) {
        self.run_of_row.push(run);
        if result > self.results[run as usize] {
            self.results[run as usize] = result;
            if result > RunResult::Pass && !error.is_empty() {
                self.errors.insert(run, error.into());
            }
        }
    }

    /// Fills a cell of the newest row.
    pub fn set(&mut self, column: usize, text: &str) {
        self.columns[column].set(self.run_of_row.len().saturating_sub(1), text);
    }

    /// Fills a whole column with a number for each run.
    pub fn fill(&mut self, name: &str, number: impl Fn(u32) -> Option<u32>) {
        let index = self.column(name);
        let mut last = (None, String::new());
        for (row, &run) in self.run_of_row.iter().enumerate() {
            if number(run) != last.0 {
                last = (
                    number(run),
                    number(run).map(|it| it.to_string()).unwrap_or_default(),
                );
            }
            self.columns[index].set(row, &last.1);
        }
    }

    pub fn add(&mut self, outcome: &Outcome) {
        let run = self.add_run();
        for card in &outcome.cards {
            self.add_row(run, outcome.result(), &outcome.error);
            for (column, text) in [&outcome.job, &card.node, &card.device, &card.uuid]
                .into_iter()
                .enumerate()
            {
                self.set(column, text);
            }
            for (name, text) in &card.factors {
                let column = self.column(name);
                self.set(column, text);
            }
        }
    }

    pub(super) fn result_of_row(&self, row: usize) -> RunResult {
        self.results[self.run_of_row[row] as usize]
    }

    /// The same slot failing in every box is one fault of their design, and not many bad cards.
    pub(crate) fn add_slots(&mut self) {
        const FEWEST_NODES: usize = 4;
        let devices = &self.columns[Self::DEVICE];
        let mut slots = Column {
            name: SLOT.into(),
            ..Column::default()
        };
        let slot_of = |device: &String| device.rsplit('/').next().unwrap_or("").to_owned();
        let mut nodes = HashMap::<_, usize>::new();
        devices
            .values
            .iter()
            .for_each(|device| *nodes.entry(slot_of(device)).or_default() += 1);
        for (value, slot) in devices.values.iter().map(slot_of).enumerate() {
            slots.set(
                value,
                if nodes[&slot] >= FEWEST_NODES {
                    &slot
                } else {
                    ""
                },
            );
        }
        slots.cells = devices
            .cells
            .iter()
            .map(|&device| slots.cell(device as usize))
            .collect();
        self.columns
            .extend(Some(slots).filter(|_| self.columns.iter().all(|column| column.name != SLOT)));
    }

    /// The rows in the order of their runs.
    pub(super) fn rows_by_run(&self) -> Vec<u32> {
        let mut rows: Vec<_> = (0..self.rows() as u32).collect();
        rows.sort_by_key(|&row| self.run_of_row[row as usize]);
        rows
    }

    /// Each run with its number.
    pub fn outcomes(&self) -> impl Iterator<Item = (u32, Outcome)> {
        let mut rows = self
            .rows_by_run()
            .into_iter()
            .map(|row| row as usize)
            .peekable();
        std::iter::from_fn(move || {
            let first = *rows.peek()?;
            let (run, text) = (self.run_of_row[first], |column: usize, row| {
                self.columns[column].text(row).to_owned()
            });
            let card = |row| {
                let given = self.columns[Self::UUID + 1..]
                    .iter()
                    .filter(|column| column.cell(row) != ABSENT);
                let factors = given
                    .map(|column| (column.name.clone(), column.text(row).into()))
                    .collect();
                Card {
                    node: text(Self::NODE, row),
                    device: text(Self::DEVICE, row),
                    uuid: text(Self::UUID, row),
                    factors,
                }
            };
            let outcome = Outcome {
                job: text(Self::JOB, first),
                result: self.results[run as usize].into(),
                error: self.errors.get(&run).cloned().unwrap_or_default(),
                cards: std::iter::from_fn(|| rows.next_if(|&row| self.run_of_row[row] == run))
                    .map(card)
                    .collect(),
                ..Outcome::default()
            };
            Some((run, outcome))
        })
    }

    /// A card keeps its record when it moves, and is named by its last slot, or by its UUID if another has that
    /// now. A row with no UUID counts for a card only if no other has been in its slot.
    pub(super) fn follow_cards_by_uuid(&mut self) {
        let slots = &self.columns[Self::DEVICE];
        let uuids = &self.columns[Self::UUID];
        if uuids.values.is_empty() {
            return;
        }
        let mut last_slot = HashMap::new();
        let mut tenants = HashMap::<_, (&str, bool)>::new();
        for (slot, uuid) in (0..self.rows())
            .map(|row| (slots.text(row), uuids.text(row)))
            .filter(|it| !it.1.is_empty())
        {
            last_slot.insert(uuid, slot);
            let (last, changed) = tenants.entry(slot).or_insert((uuid, false));
            *changed = *changed || *last != uuid;
            *last = uuid;
        }
        let mut cards = Column {
            name: slots.name.clone(),
            ..Column::default()
        };
        for row in 0..self.rows() {
            let uuid = match (
                uuids.text(row),
                tenants
                    .get(slots.text(row))
                    .filter(|_| slots.cell(row) != ABSENT),
            ) {
                ("", Some((only, false))) => only,
                ("", None) => {
                    cards.set(row, slots.text(row));
                    continue;
                }
                (uuid, _) => uuid,
            };
            let is_there = |slot: &&str| ids::node_of(slot) != *slot && tenants[slot].0 == uuid;
            cards.set(
                row,
                last_slot
                    .get(uuid)
                    .copied()
                    .filter(is_there)
                    .unwrap_or(uuid),
            );
        }
        self.columns[Self::DEVICE] = cards;
    }
}
