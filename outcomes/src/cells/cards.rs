//! Reads the cards of a run, and how many it had.

use std::borrow::Cow;

use super::{is_digits, whole};
use crate::columns::is_among;

/// The most cards that a range such as `0-7` may name.
const MOST_CARDS_IN_A_RANGE: u32 = 256;
/// The most cards in one cell.
const MOST_CARDS: usize = 4096;
/// The most bytes of a card's index, address or UUID.
const LONGEST_CARD_BYTES: usize = 100;
/// The words that may stand before a card's index.
const CARD_WORDS: &str = "gpu gpus cuda card nvidia dev device idx index id slot g hip rocm xpu";
/// What a cell may say of a run that had no card, or does not say which.
const NO_CARD: [&str; 8] = [
    "cpu",
    "cuda",
    "gpu",
    "all",
    "none",
    "-1",
    "nodevfiles",
    "(null)",
];
/// What Slurm puts before the indexes of a job's cards: `gpu:a100:2(IDX:0-1)`.
const SLURM_INDEXES: &str = "(IDX:";

/// One card that a cell names.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Card<'a> {
    /// Which of the run's nodes has it. `None` if each of them has such a card.
    pub(crate) node: Option<usize>,
    /// Its index or its PCI address. It may be empty.
    pub(crate) index: Cow<'a, str>,
    /// It may be empty.
    pub(crate) uuid: &'a str,
}

/// The cards that a cell names for a run on `nodes`. `None` if it holds something else, such as
/// the name of a model.
pub(crate) fn read<'a>(text: &'a str, nodes: &[Cow<'_, str>]) -> Option<Vec<Card<'a>>> {
    let mut cards = Vec::new();
    if NO_CARD.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Some(cards);
    }
    if text.contains(SLURM_INDEXES) {
        add_slurms(text, nodes.len(), &mut cards)?;
    } else {
        add_list(text, nodes, None, &mut cards)?;
    }
    Some(cards)
}

/// The items of a list, whatever stands between and around them.
pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    let separates = |mark: char| mark.is_whitespace() || ",;|+[](){}'\"".contains(mark);
    text.split(separates).filter(|item| !item.is_empty())
}

/// Reads `gpu:2(IDX:0-1)`, or one of those for each of the run's nodes.
fn add_slurms<'a>(text: &'a str, nodes: usize, cards: &mut Vec<Card<'a>>) -> Option<()> {
    let lists: Vec<_> = text.split(SLURM_INDEXES).skip(1).collect();
    let is_for_each_node = nodes > 1 && lists.len() > 1;
    if is_for_each_node && lists.len() != nodes {
        return None;
    }
    for (node, list) in lists.into_iter().enumerate() {
        let (indexes, _) = list.split_once(')')?;
        add_list(indexes, &[], is_for_each_node.then_some(node), cards)?;
    }
    Some(())
}

fn add_list<'a>(
    text: &'a str,
    nodes: &[Cow<'_, str>],
    mut node: Option<usize>,
    cards: &mut Vec<Card<'a>>,
) -> Option<()> {
    // "0 - 3" is a range, though its spaces would separate items.
    if let Some((low, high)) = text.split_once(" - ") {
        return add_range(low, high, node, cards);
    }
    for mut item in items(text) {
        // In "a1:0,1 a2:2,3" a node holds for the indexes that follow it.
        if let Some((position, rest)) = after_node(item, nodes) {
            node = Some(position);
            item = rest;
        }
        add_item(item, node, cards)?;
    }
    Some(())
}

/// The position of the node whose name an item such as `a1/gpu0` starts with, and what follows.
fn after_node<'a>(item: &'a str, nodes: &[Cow<'_, str>]) -> Option<(usize, &'a str)> {
    if item.starts_with(|first: char| first.is_ascii_digit()) && !item.contains([':', '/']) {
        return None;
    }
    let rest_after = |node: &str| {
        item.strip_prefix(node)?
            .strip_prefix([':', '/', '-', '_', '.'])
    };
    let mut nodes = nodes.iter().enumerate().take(MOST_CARDS);
    nodes.find_map(|(position, node)| Some((position, rest_after(node)?)))
}

fn add_item<'a>(item: &'a str, node: Option<usize>, cards: &mut Vec<Card<'a>>) -> Option<()> {
    if item.len() > LONGEST_CARD_BYTES {
        return None;
    }
    let mut card = Card {
        node,
        ..Card::default()
    };
    if is_uuid(item) {
        card.uuid = item;
    } else if is_pci_address(item) || is_one_letter(item) {
        card.index = item.into();
    } else if let Some((low, high)) = item.split_once(['-', '–'])
        && index_in(low).is_some()
    {
        return add_range(low, high, node, cards);
    } else if let Some(index) = index_in(whole(item)) {
        card.index = index.into();
    } else {
        // The word of "GPU 0" is an item by itself.
        return (item.is_empty() || ends_with_card_word(item)).then_some(());
    }
    add_card(card, cards)
}

fn add_range(low: &str, high: &str, node: Option<usize>, cards: &mut Vec<Card<'_>>) -> Option<()> {
    let low: u32 = index_in(low)?.parse().ok()?;
    let high: u32 = index_in(high)?.parse().ok()?;
    if high.checked_sub(low)? >= MOST_CARDS_IN_A_RANGE {
        return None;
    }
    for index in low..=high {
        let card = Card {
            node,
            index: index.to_string().into(),
            uuid: "",
        };
        add_card(card, cards)?;
    }
    Some(())
}

fn add_card<'a>(card: Card<'a>, cards: &mut Vec<Card<'a>>) -> Option<()> {
    // A node's cards come together, so only the last few can be this one again.
    let latest = cards.iter().rev().take(MOST_CARDS_IN_A_RANGE as usize);
    let mut of_its_node = latest.take_while(|other| other.node == card.node);
    if !of_its_node.any(|other| *other == card) {
        cards.push(card);
    }
    (cards.len() <= MOST_CARDS).then_some(())
}

/// The digits of `3`, `gpu3`, `cuda:3` or `/dev/nvidia3`, but not of `A100`.
fn index_in(item: &str) -> Option<&str> {
    let before = item.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let digits = &item[before.len()..];
    let is_index = matches!(before, "" | "#") || ends_with_card_word(before);
    if !is_index || digits.is_empty() {
        return None;
    }
    // `02` and `2` are one card.
    match digits.trim_start_matches('0') {
        "" => Some("0"),
        index => Some(index),
    }
}

fn ends_with_card_word(text: &str) -> bool {
    let text = text.trim_end_matches([':', '-', '_', '#', '=']);
    let word = text.rsplit(|mark: char| !mark.is_alphanumeric()).next();
    word.is_some_and(|word| is_among(&word.to_ascii_lowercase(), CARD_WORDS))
}

/// Whether the text is the UUID of a card or of a part of one, and not a name such as "GPU-3".
pub(crate) fn is_uuid(text: &str) -> bool {
    let Some(id) = text.strip_prefix("GPU-").or(text.strip_prefix("MIG-")) else {
        return false;
    };
    id.len() > "12345678".len() || id.contains(|letter: char| letter.is_ascii_alphabetic())
}

fn is_pci_address(text: &str) -> bool {
    let fits = |letter: char| letter.is_ascii_hexdigit() || letter == ':' || letter == '.';
    text.contains(':') && text.contains('.') && text.chars().all(fits)
}

fn is_one_letter(text: &str) -> bool {
    matches!(text.as_bytes(), [letter] if letter.is_ascii_alphabetic())
}

/// Whether a column's `1,0` is card 1 with a decimal comma, and not cards 1 and 0.
pub(crate) fn has_decimal_comma(cells: &[&str]) -> bool {
    let is_decimal = |cell: &&str| cell.contains(',') && is_digits(whole(cell));
    let names_a_card_twice = cells.iter().any(|cell| matches!(*cell, "0,0" | "0,00"));
    let varies = cells.windows(2).any(|two| two[0] != two[1]);
    names_a_card_twice || (varies && cells.iter().all(is_decimal))
}

/// A number of GPUs, from `4`, `4.0` or Slurm's `gpu:4`.
pub(crate) fn count(text: &str) -> Option<u32> {
    let text = text.strip_prefix("gpu:").unwrap_or(text);
    whole(text).parse().ok()
}

/// The model and the number of GPUs in `A100`, `4x A100`, `a100:4` or `gpu:a100:4`.
pub(crate) fn model_and_count(text: &str) -> (&str, Option<u32>) {
    let text = text.strip_prefix("gpu:").unwrap_or(text);
    if let Some((model, number)) = text.rsplit_once(':')
        && let Ok(number) = number.parse()
    {
        return (model, Some(number));
    }
    if let Some((number, model)) = text.split_once(['x', '×'])
        && let Ok(number) = number.trim().parse()
    {
        return (model.trim(), Some(number));
    }
    (text, None)
}

/// The number of GPUs in Slurm's TRES (`cpu=8,gres/gpu=4`) or GRES (`gpu:a100:4`).
///
/// The TRES give the total, or a number for each type of card (`gres/gpu:a100=4`), or both.
pub(crate) fn count_in_resources(text: &str) -> Option<u32> {
    let mut of_types = None;
    for resource in text.split(',') {
        if let Some(total) = resource.strip_prefix("gres/gpu=") {
            return total.parse().ok();
        }
        let name = resource.strip_prefix("gres/").unwrap_or(resource);
        if name.starts_with("gpu:") {
            let number: u32 = name.rsplit(['=', ':']).next()?.parse().ok()?;
            of_types = Some(number.saturating_add(of_types.unwrap_or(0)));
        }
    }
    of_types
}
