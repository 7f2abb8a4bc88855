//! Folds repeats, so that a log of any length gives a bounded number of clues.

use std::collections::HashMap;

use fleet_proto::Clue;

/// A repeat after this long is another incident.
const INCIDENT_GAP_MS: i64 = 10 * 60 * 1000;
const MOST_OF_A_KIND: usize = 64;
/// A kind is a code, with its Xid or CUDA error. Past this many, further numbers fold into one.
const MOST_KINDS: usize = 256;

#[derive(Default)]
pub struct Clues {
    kinds: HashMap<String, Vec<Clue>>,
}

fn same_source(left: &Clue, right: &Clue) -> bool {
    let key = |clue: &'_ Clue| (clue.gpu, clue.pid, clue.rank, clue.raised);
    key(left) == key(right)
        && (&left.node, &left.pci_address, &left.program, &left.values)
            == (
                &right.node,
                &right.pci_address,
                &right.program,
                &right.values,
            )
}

impl Clues {
    /// `complete` fills in what is costly to find, and runs only for a clue that is not a repeat.
    pub fn add(&mut self, mut clue: Clue, complete: impl FnOnce(&mut Clue)) {
        let detail = clue
            .values
            .get("number")
            .or(clue.values.get("name"))
            .or(clue.values.keys().next());
        let mut kind = format!("{} {}", clue.code, detail.map_or("", String::as_str));
        if self.kinds.len() >= MOST_KINDS && !self.kinds.contains_key(&kind) {
            kind.clone_from(&clue.code);
        }
        let alike = self.kinds.entry(kind).or_default();
        let soon_after = |earlier: &Clue| {
            let gap = clue
                .at
                .zip(earlier.last_at)
                .and_then(|(now, then)| now.ms_after(&then));
            !clue.about_node || gap.is_none_or(|gap| gap.abs() < INCIDENT_GAP_MS)
        };
        if let Some(earlier) = alike
            .iter_mut()
            .rev()
            .find(|earlier| same_source(earlier, &clue) && soon_after(earlier))
        {
            earlier.count = earlier.count + 1;
            earlier.last_line = clue.line;
            earlier.last_at = clue.at.or(earlier.last_at);
            return;
        }
        // The first is the likeliest cause, and the latest the likeliest to belong to the job.
        if alike.len() == MOST_OF_A_KIND {
            alike[0].count += alike.remove(MOST_OF_A_KIND / 2).count;
        }
        complete(&mut clue);
        alike.push(Clue {
            count: 1,
            last_line: clue.line,
            last_at: clue.at,
            ..clue
        });
    }

    pub fn take(&mut self) -> Vec<Clue> {
        let mut clues: Vec<_> = std::mem::take(&mut self.kinds)
            .into_values()
            .flatten()
            .collect();
        clues.sort_by(|left, right| {
            (left.line, left.column, &left.code).cmp(&(right.line, right.column, &right.code))
        });
        clues
    }
}
