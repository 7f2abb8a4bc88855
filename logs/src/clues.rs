//! Folds repeats, so that a log of any length gives a bounded number of clues.

use std::collections::HashMap;

use fleet_proto::Clue;

/// A node's line that repeats after this long is another incident.
const INCIDENT_GAP_MS: i64 = 10 * 60 * 1000;
/// How many different clues of one kind are kept.
const MOST_OF_A_KIND: usize = 64;
/// A kind is a code, with its Xid or CUDA error. Past this many, further numbers fold into one.
const MOST_KINDS: usize = 256;

/// The clues of one log so far.
#[derive(Default)]
pub(crate) struct Clues {
    kinds: HashMap<String, Vec<Clue>>,
}

impl Clues {
    /// Adds a clue, or counts it as a repeat of an earlier one.
    ///
    /// `complete` fills in what is costly to find, and runs only for a clue that is not a repeat.
    pub(crate) fn add(&mut self, mut clue: Clue, complete: impl FnOnce(&mut Clue)) {
        let kind = self.kind_of(&clue);
        let alike = self.kinds.entry(kind).or_default();
        if let Some(earlier) = alike.iter_mut().rfind(|earlier| repeats(&clue, earlier)) {
            earlier.count += 1;
            earlier.last_line = clue.line;
            earlier.last_at = clue.at.or(earlier.last_at);
            return;
        }
        if alike.len() == MOST_OF_A_KIND {
            // The first is the likeliest cause, and the latest the likeliest to belong to the job,
            // so one from the middle makes room.
            let dropped = alike.remove(MOST_OF_A_KIND / 2);
            alike[0].count += dropped.count;
        }
        complete(&mut clue);
        alike.push(Clue {
            count: 1,
            last_line: clue.line,
            last_at: clue.at,
            ..clue
        });
    }

    /// Gives the line of an exception to the clue that opened its traceback.
    ///
    /// An exception that no signature knows has the same code as the traceback's first line, and
    /// is folded into that. Without this, a report could quote only that first line.
    pub(crate) fn end_traceback(&mut self, exception: &Clue, text: impl FnOnce() -> String) {
        let kind = self.kind_of(exception);
        let mut alike = self.kinds.get_mut(&kind).into_iter().flatten();
        let opening = alike.rfind(|clue| clue.rank == exception.rank && clue.opens_traceback());
        // The last exception wins, since the job may have got over an earlier one.
        if let Some(opening) = opening {
            opening.set_exception(exception.line, text());
        }
    }

    /// Takes all clues, in the order of their lines.
    pub(crate) fn take(&mut self) -> Vec<Clue> {
        let kinds = std::mem::take(&mut self.kinds);
        let mut clues: Vec<_> = kinds.into_values().flatten().collect();
        clues.sort_by(|left, right| {
            (left.line, left.column, &left.code).cmp(&(right.line, right.column, &right.code))
        });
        clues
    }

    fn kind_of(&self, clue: &Clue) -> String {
        let detail = clue
            .values
            .get(Clue::NUMBER)
            .or(clue.values.get(Clue::NAME))
            .or(clue.values.keys().next());
        let kind = format!("{} {}", clue.code, detail.map_or("", String::as_str));
        if self.kinds.len() >= MOST_KINDS && !self.kinds.contains_key(&kind) {
            return clue.code.clone();
        }
        kind
    }
}

/// Whether a clue says again what an earlier one of its kind said.
fn repeats(clue: &Clue, earlier: &Clue) -> bool {
    same_source(clue, earlier) && !is_new_incident(clue, earlier)
}

fn same_source(left: &Clue, right: &Clue) -> bool {
    left.gpu == right.gpu
        && left.pid == right.pid
        && left.rank == right.rank
        && left.raised == right.raised
        && left.node == right.node
        && left.pci_address == right.pci_address
        && left.program == right.program
        && left.signature_values().eq(right.signature_values())
}

fn is_new_incident(clue: &Clue, earlier: &Clue) -> bool {
    let (Some(now), Some(then)) = (clue.at, earlier.last_at) else {
        return false;
    };
    let gap_ms = now.ms_after(&then);
    clue.about_node && gap_ms.is_some_and(|gap_ms| gap_ms.abs() >= INCIDENT_GAP_MS)
}
