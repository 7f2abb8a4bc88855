//! Slurm's hostlists: `gpu[01-16,20]`.

use std::cmp::Ordering;

use crate::ids::MAX_NAME_BYTES;
use crate::text::shorten;

/// The most names in one list: ten times the largest fleet that fleetctl is built for.
pub const MAX_NAMES: usize = 100_000;
const MAX_DIGITS: usize = 18;

/// Why a text is not a hostlist.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{:?} is not a hostlist: {reason}. An example: gpu[01-16,20]", shorten(.text, 80))]
pub struct HostlistError {
    text: String,
    reason: String,
}

/// Splits at commas and white space outside brackets.
pub fn terms(text: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separates = move |c: char| {
        inside = c == '[' || (inside && c != ']');
        !inside && (c == ',' || c.is_whitespace())
    };
    text.split(separates).filter(|term| !term.is_empty())
}

/// Every name, in the order written, repeats included.
pub fn expand(text: &str) -> Result<Vec<String>, HostlistError> {
    let mut names = Vec::new();
    for term in terms(text) {
        let more = expand_term(term, MAX_NAMES - names.len());
        names.extend(more.map_err(|reason| HostlistError {
            text: term.to_owned(),
            reason,
        })?);
    }
    Ok(names)
}

fn too_many() -> String {
    format!("it names more than {MAX_NAMES} nodes")
}

fn expand_term(term: &str, room: usize) -> Result<Vec<String>, String> {
    let mut names = vec![String::new()];
    let mut rest = term;
    while !rest.is_empty() {
        let (choices, after) = if let Some(opened) = rest.strip_prefix('[') {
            let (ranges, after) = opened.split_once(']').ok_or("a '[' is not closed")?;
            (numbers(ranges, room)?, after)
        } else {
            let (literal, after) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
            if literal.contains(']') {
                return Err("a ']' has no '['".into());
            }
            (vec![literal.to_owned()], after)
        };
        if names.len().saturating_mul(choices.len()) > room {
            return Err(too_many());
        }
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        if longest(&names) + longest(&choices) > MAX_NAME_BYTES {
            return Err(format!("a name is longer than {MAX_NAME_BYTES} bytes"));
        }
        names = names
            .iter()
            .flat_map(|name| choices.iter().map(move |end| format!("{name}{end}")))
            .collect();
        rest = after;
    }
    Ok(names)
}

fn numbers(ranges: &str, room: usize) -> Result<Vec<String>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (low_text, high_text) = range.split_once('-').unwrap_or((range, range));
        let (Some(low), Some(high)) = (number(low_text), number(high_text)) else {
            return Err(format!(
                "{:?} is neither a number nor LOW-HIGH",
                shorten(range, 40)
            ));
        };
        if high < low {
            return Err(format!("the range {range} runs backwards"));
        }
        if high - low >= (room - numbers.len()) as u64 {
            return Err(too_many());
        }
        numbers
            .extend((low..=high).map(|number| format!("{number:0width$}", width = low_text.len())));
    }
    Ok(numbers)
}

fn number(digits: &str) -> Option<u64> {
    let plain = digits.len() <= MAX_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit());
    if plain { digits.parse().ok() } else { None }
}

/// A name split around its last number.
struct Numbered<'a> {
    prefix: &'a str,
    digits: &'a str,
    suffix: &'a str,
}

impl<'a> Numbered<'a> {
    fn new(name: &'a str) -> Self {
        let (head, suffix) =
            name.split_at(name.trim_end_matches(|c: char| !c.is_ascii_digit()).len());
        let (prefix, digits) =
            head.split_at(head.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match number(digits) {
            Some(_) => Self {
                prefix,
                digits,
                suffix,
            },
            None => Self {
                prefix: name,
                digits: "",
                suffix: "",
            },
        }
    }

    /// What the names in one pair of brackets have in common.
    fn family(&self) -> (&'a str, &'a str, bool) {
        (self.prefix, self.suffix, !self.digits.is_empty())
    }

    fn key(&self) -> impl Ord + use<'a> {
        (self.family(), self.digits.len(), self.digits)
    }
}

/// The order that people expect: n2 before n10.
pub fn compare(left: &str, right: &str) -> Ordering {
    Numbered::new(left).key().cmp(&Numbered::new(right).key())
}

/// The shortest plain hostlist of these names, sorted and without repeats.
pub fn fold<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let names: Vec<S> = names.into_iter().collect();
    let mut names: Vec<_> = names
        .iter()
        .map(|name| Numbered::new(name.as_ref()))
        .collect();
    names.sort_by_key(Numbered::key);
    names.dedup_by_key(|name| name.key());
    let families = names.chunk_by(|left, right| left.family() == right.family());
    families.map(fold_family).collect::<Vec<_>>().join(",")
}

fn fold_family(family: &[Numbered<'_>]) -> String {
    let Numbered {
        prefix,
        digits,
        suffix,
    } = family[0];
    if family.len() == 1 {
        return format!("{prefix}{digits}{suffix}");
    }
    let mut ranges: Vec<Range<'_>> = Vec::new();
    for name in family {
        match ranges.last_mut() {
            Some(range) if range.is_followed_by(name.digits) => range.high = name.digits,
            _ => ranges.push(Range {
                low: name.digits,
                high: name.digits,
            }),
        }
    }
    let written: Vec<_> = ranges.iter().map(Range::written).collect();
    format!("{prefix}[{}]{suffix}", written.join(","))
}

/// Consecutive numbers, as their digits. The lowest sets the padding of all.
struct Range<'a> {
    low: &'a str,
    high: &'a str,
}

impl Range<'_> {
    fn is_followed_by(&self, digits: &str) -> bool {
        let width = self.low.len();
        number(self.high).is_some_and(|high| format!("{:0width$}", high + 1) == digits)
    }

    fn written(&self) -> String {
        if self.low == self.high {
            self.low.to_owned()
        } else {
            format!("{}-{}", self.low, self.high)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn expands_as_slurm_does() {
        for (text, names) in [
            ("n[08-11,15],x", "n08 n09 n10 n11 n15 x"),
            ("n[9-10] n[1-003]", "n9 n10 n1 n2 n3"),
            ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
            ("n[1-2],n1", "n1 n2 n1"),
            ("n[1-2]-ib", "n1-ib n2-ib"),
            ("n[1, 3]\r\nm,", "n1 n3 m"),
        ] {
            assert_eq!(expand(text).unwrap().join(" "), names);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, reason) in [
            ("n[3-1]", "runs backwards"),
            ("n[1-5:2]", "neither a number"),
            ("n[]", "neither a number"),
            ("n[+1]", "neither a number"),
            ("n[[1]]", "neither a number"),
            ("n[1-2", "not closed"),
            ("n1]", "has no '['"),
            ("n[0-999999999999]", "more than 100000"),
            ("n[1-1000]m[1-1000]", "more than 100000"),
            ("n[1-100000],m", "more than 100000"),
            (&"[1]".repeat(300), "longer than 253"),
        ] {
            assert!(
                expand(text).unwrap_err().to_string().contains(reason),
                "{text}"
            );
        }
    }

    #[test]
    fn folds_in_natural_order() {
        assert_eq!(fold(["n10", "n9", "x", "n11", "n9", "n13"]), "n[9-11,13],x");
        assert_eq!(fold(["gpu09-ib", "gpu10-ib", "gpu"]), "gpu,gpu[09-10]-ib");
        assert_eq!(fold([""; 0]), "");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn folding_keeps_every_name(names in prop::collection::btree_set("[ab][0-1]{0,2}[089]{0,2}(-i)?", 0..40)) {
            let expanded = expand(&fold(&names)).unwrap();
            prop_assert_eq!(expanded.len(), names.len());
            prop_assert_eq!(expanded.into_iter().collect::<BTreeSet<_>>(), names);
        }

        #[test]
        fn any_text_expands_to_plain_names_or_is_refused(text in r"[\[\]n0-9é, -]{0,16}") {
            for name in expand(&text).unwrap_or_default() {
                prop_assert!(!name.is_empty() && !name.contains(['[', ']', ',', ' ']));
            }
        }
    }
}
