//! Reads the nodes of a run: a name, a hostlist, or a list as Python, PBS or LSF writes it.

use std::borrow::Cow;

use fleet_proto::hostlist;
use fleet_proto::ids::MAX_NAME_BYTES;
use foldhash::HashSet;

use super::is_digits;

/// What a list may stand in, or have around each name.
const QUOTES: [char; 2] = ['\'', '"'];
const BRACKETS: [(char, char); 3] = [('[', ']'), ('(', ')'), ('{', '}')];

/// How a column writes its nodes.
#[derive(Clone, Copy, Default)]
pub(crate) struct NodeStyle {
    /// Whether `a1 a2` is two nodes, and not one that has a space in its name.
    pub(crate) spaces_separate: bool,
    /// Whether it is the `exec_host` of PBS (`a1/0*8+a2/0*8`) or of LSF (`8*a1:8*a2`).
    pub(crate) is_exec_host: bool,
}

impl NodeStyle {
    /// The nodes that a cell names, each once. `None` if it is no name and no list.
    pub(crate) fn read(self, text: &str) -> Option<Vec<Cow<'_, str>>> {
        if text.contains(char::is_control) && !text.contains(['\t', '\n']) {
            return None;
        }
        if !self.is_list(text) {
            // sacct ends a name that it has cut short with a plus.
            let is_whole = text.len() <= MAX_NAME_BYTES && !text.ends_with('+');
            return is_whole.then(|| vec![text.into()]);
        }
        let mut names = hostlist::expand(&self.as_hostlist(text)).ok()?;
        let is_odd = |name: &String| name.contains(char::is_control) || name.ends_with('+');
        if names.is_empty() || names.iter().any(is_odd) {
            return None;
        }
        let mut seen = HashSet::default();
        let is_first: Vec<_> = names
            .iter()
            .map(|name| seen.insert(name.as_str()))
            .collect();
        let mut is_first = is_first.into_iter();
        names.retain(|_| is_first.next().unwrap_or(true));
        Some(names.into_iter().map(Cow::from).collect())
    }

    fn is_list(self, text: &str) -> bool {
        self.is_exec_host
            || text.contains([',', '[', ';', '|', '\t', '\n'])
            || text.starts_with(['(', '{'])
            || (self.spaces_separate && text.contains(' '))
    }

    fn as_hostlist(self, text: &str) -> String {
        if self.is_exec_host {
            let hosts: Vec<_> = text.split(['+', ':']).map(without_slots).collect();
            return hosts.join(",");
        }
        let inner = |&(open, close): &(char, char)| text.strip_prefix(open)?.strip_suffix(close);
        // A list of plain numbers in brackets is a hostlist already.
        let has_names = text.contains(char::is_alphabetic) || text.contains(QUOTES);
        let list = BRACKETS.iter().find_map(inner).filter(|_| has_names);
        let unquoted = list.unwrap_or(text).replace(QUOTES, "");
        unquoted.replace([';', '|'], ",")
    }
}

/// The host of PBS's `a1/0*8` or LSF's `8*a1`.
fn without_slots(host: &str) -> &str {
    let host = host.split_once('/').map_or(host, |(name, _)| name);
    host.split_once('*').map_or(host, |(_, name)| name)
}

/// Whether the spaces in these cells stand between nodes.
///
/// They do if some cell's words are numbered alike (`a1 a2`), or each also stand alone in a cell.
/// They do not in `node 1` or `rack1 node2`.
pub(crate) fn spaces_separate(cells: &[&str]) -> bool {
    let alone: HashSet<_> = cells.iter().copied().collect();
    let family = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
    let mut with_spaces = cells.iter().filter(|cell| cell.contains(' '));
    with_spaces.any(|cell| {
        let words: Vec<_> = cell.split_whitespace().collect();
        let is_one_family = words.windows(2).all(|two| family(two[0]) == family(two[1]));
        is_one_family || words.iter().all(|word| alone.contains(word))
    })
}

/// Whether a cell could be a number of nodes.
pub(crate) fn is_count(text: &str) -> bool {
    is_digits(super::whole(text))
}

/// Whether a cell says that the run had no node, as Slurm's "None assigned" does.
pub(crate) fn is_none(text: &str) -> bool {
    matches!(
        text,
        "" | "None" | "None assigned" | "(null)" | "<none>" | "[]"
    )
}
