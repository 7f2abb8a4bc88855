//! Searches a log in bulk, and looks closely only at the lines that the search stops on.

use fleet_proto::{Clue, Log, Moment, text};
use memchr::{memchr_iter, memchr2, memrchr2};

use crate::clues::Clues;
use crate::headway::{self, Progress};
use crate::signatures::{CONTEXT, HARMLESS, Signature};
use crate::smi::Smi;
use crate::traceback::Traceback;
use crate::{Signatures, line, time};

/// Of a longer line, this much on each side of a hit is looked at.
const REACH: usize = 8 << 10;
/// A line with no end in sight is searched in pieces of this size.
const LONGEST_HELD: usize = 1 << 20;
/// How much is kept of what came before: for the last time stamp, and for how the log ends.
const TAIL: usize = 8 << 10;
/// How much of what came before a clue is searched for progress and for a traceback.
const LEAD_UP: usize = 1500;
const QUOTED_CHARS: usize = 400;

pub struct Scanner<'a> {
    signatures: &'a Signatures,
    /// The start of a line whose end has not come.
    held: Vec<u8>,
    tail: Vec<u8>,
    /// The number of the line that the scan has reached.
    line: u64,
    first_at: Option<Moment>,
    smi: Smi,
    /// A line that told little, and may be the first half of one that was wrapped.
    half: Option<(u64, String)>,
    clues: Clues,
    clues_seen: u64,
    progress: Progress,
}

impl<'a> Scanner<'a> {
    pub fn new(signatures: &'a Signatures) -> Self {
        let (held, tail, smi, clues, progress) = Default::default();
        Self {
            signatures,
            held,
            tail,
            line: 1,
            first_at: None,
            smi,
            half: None,
            clues,
            clues_seen: 0,
            progress,
        }
    }

    /// The bytes may end anywhere.
    pub fn feed(&mut self, bytes: &[u8]) {
        let mut held = std::mem::take(&mut self.held);
        held.extend_from_slice(bytes);
        let last_end = memrchr2(b'\n', b'\r', bytes).map(|at| held.len() - bytes.len() + at + 1);
        if let Some(whole) = last_end.or((held.len() > LONGEST_HELD).then_some(held.len())) {
            self.scan(&held[..whole]);
            held.drain(..whole);
        }
        self.held = held;
    }

    /// The clues since the last call, for a log that is still being written.
    pub fn take_clues(&mut self) -> Vec<Clue> {
        self.clues.take()
    }

    pub fn finish(mut self) -> Log {
        let cut_off = std::mem::take(&mut self.held);
        self.scan(&cut_off);
        self.progress.note(&self.tail, self.line);
        Log {
            lines: self.line - u64::from(self.tail.last().is_none_or(|&byte| byte == b'\n')),
            first_at: self.first_at,
            last_at: last_time(&self.tail),
            headway: self.progress.into_lines(),
            finished_line: headway::finished_line(&self.tail, self.line),
            clues: self.clues.take(),
            ..Log::default()
        }
    }

    fn scan(&mut self, text: &[u8]) {
        // PowerShell appends UTF-16 to any file, and text from a web page has no-break spaces.
        let odd = memchr2(0, 0xa0, text).map(|_| {
            String::from_utf8_lossy(text)
                .replace('\0', "")
                .replace('\u{a0}', " ")
        });
        let text = odd.as_ref().map_or(text, String::as_bytes);
        if self.tail.len() < TAIL && self.first_at.is_none() {
            self.first_at = String::from_utf8_lossy(&text[..text.len().min(TAIL)])
                .lines()
                .find_map(time::in_line);
        }
        let mut from = 0;
        let mut counted = 0;
        while from < text.len() {
            let every_line = self.smi.is_open() || self.half.is_some();
            let found = || {
                self.signatures
                    .search
                    .shortest_match_at(text, from)
                    .map(|end| end.saturating_sub(1).max(from))
            };
            let Some(hit) = every_line.then_some(from).or_else(found) else {
                break;
            };
            let back = hit.saturating_sub(REACH).max(from);
            let ahead = text.len().min(hit + REACH);
            let start = memrchr2(b'\n', b'\r', &text[back..hit]).map_or(back, |at| back + at + 1);
            let end = memchr2(b'\n', b'\r', &text[hit..ahead]).map_or(ahead, |at| hit + at);
            self.line += memchr_iter(b'\n', &text[counted..start]).count() as u64;
            counted = start;
            if start < end {
                self.look_at(&text[start..end], &text[..start]);
            }
            from = end + usize::from(end < ahead);
        }
        self.line += memchr_iter(b'\n', &text[counted..]).count() as u64;
        self.tail
            .extend_from_slice(&text[text.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
    }

    fn look_at(&mut self, raw: &[u8], before: &[u8]) {
        let whole = line::unwrapped(raw);
        let whole = if whole.contains("><") {
            whole.replace("><", ">\n<")
        } else {
            whole
        };
        for line in whole.lines().filter(|line| !line.trim().is_empty()) {
            let rewritten = self.smi.rewrite(line);
            let (mut found, told) = self.recognise(rewritten.as_deref().unwrap_or(line));
            let mut number = self.line;
            let mut quoted = line.to_owned();
            if let Some((first_number, first)) = self.half.take().filter(|_| !told) {
                // A terminal wraps in mid-word, and a program at a space.
                let joined =
                    [" ", ""].map(|gap| format!("{first}{gap}{}", line::continuation(line)));
                if let Some((text, clues)) = joined.into_iter().find_map(|text| {
                    Some(self.recognise(&text))
                        .filter(|it| it.1)
                        .map(|it| (text, it.0))
                }) {
                    found = clues;
                    number = first_number;
                    quoted = text;
                }
            }
            if !told && number == self.line && found.iter().any(|clue| clue.code != CONTEXT) {
                self.half = Some((self.line, line.trim_end_matches([' ', '|', '│']).into()));
            }
            for mut clue in found {
                let of_job = !clue.about_node && clue.code != CONTEXT;
                let lead_up = if of_job {
                    lead_up(&self.tail, before)
                } else {
                    Vec::new()
                };
                let traceback = Traceback::at_end_of(&lead_up);
                if of_job
                    && (traceback == Traceback::Ignored || line.contains("Exception ignored in"))
                {
                    continue;
                }
                clue.raised =
                    of_job && (traceback == Traceback::Raised || line.contains("Traceback (most"));
                line::attribute(&whole, &mut clue);
                if clue.about_node && clue.pci_address.is_empty() && self.smi.is_open() {
                    clue.pci_address.clone_from(&self.smi.pci_address);
                }
                self.clues_seen += 1;
                clue.line = number;
                clue.column = self.clues_seen;
                clue.at = time::in_line(&whole);
                self.clues.add(clue, |clue| {
                    self.progress.note(&lead_up, self.line);
                    let words: Vec<_> = quoted.split_whitespace().collect();
                    clue.text = text::printable(&text::shorten(&words.join(" "), QUOTED_CHARS));
                    // A traceback has no time of its own, and a card's counters stand far below their report's.
                    let earlier = || last_time(before).or_else(|| last_time(&self.tail));
                    clue.at = clue.at.or_else(earlier);
                });
            }
        }
    }

    /// The line's clues, and whether it is more than a failure of unknown kind.
    fn recognise(&self, line: &str) -> (Vec<Clue>, bool) {
        let (context, others): (Vec<_>, Vec<_>) = self
            .signatures
            .candidates(line)
            .partition(|signature| signature.spec.code == CONTEXT);
        let mut clues: Vec<_> = context
            .into_iter()
            .filter_map(|signature| clue_of(signature, line))
            .collect();
        let first = |fallback: bool| {
            others
                .iter()
                .filter(|signature| signature.is_fallback == fallback)
                .find_map(|signature| clue_of(signature, line))
        };
        let cuda_error = || {
            let values = [(
                "name".into(),
                self.signatures.cuda_errors.find(line)?.into(),
            )]
            .into();
            Some(Clue {
                code: "cuda-error".into(),
                values,
                ..Clue::default()
            })
        };
        let known = first(false).or_else(cuda_error);
        let told = known.is_some();
        clues.extend(
            known
                .or_else(|| first(true))
                .filter(|clue| clue.code != HARMLESS),
        );
        (clues, told)
    }
}

fn lead_up(tail: &[u8], before: &[u8]) -> Vec<u8> {
    let from_tail = LEAD_UP.saturating_sub(before.len());
    [
        &tail[tail.len().saturating_sub(from_tail)..],
        &before[before.len().saturating_sub(LEAD_UP)..],
    ]
    .concat()
}

fn clue_of(signature: &Signature, line: &str) -> Option<Clue> {
    let (pattern, found) = signature.captures(line)?;
    let mut clue = Clue {
        code: signature.spec.code.clone(),
        about_node: signature.spec.about_node,
        ..Clue::default()
    };
    for (name, group) in pattern
        .capture_names()
        .flatten()
        .filter_map(|name| Some((name, found.name(name)?)))
    {
        let value = text::printable(&text::shorten(
            String::from_utf8_lossy(group.as_bytes()).trim(),
            QUOTED_CHARS,
        ));
        match name {
            "pci" => clue.pci_address = line::pci_address(&value).unwrap_or_default(),
            "gpu" => clue.gpu = value.parse().ok(),
            "pid" => clue.pid = value.parse().ok(),
            "program" => clue.program = value,
            "node" => {
                clue.node = fleet_proto::ids::check_node_name(&value)
                    .map(|()| value)
                    .unwrap_or_default()
            }
            _ => drop(clue.values.insert(name.into(), value)),
        }
    }
    Some(clue)
}

fn last_time(text: &[u8]) -> Option<Moment> {
    String::from_utf8_lossy(&text[text.len().saturating_sub(TAIL)..])
        .lines()
        .rev()
        .find_map(time::in_line)
}
