//! Decides whether wrong words in copies with the host are the fault of the link or of the memory.
//!
//! A copy passes through both. The worker puts a wrong word down to the link when it cannot find
//! the memory bad at that moment, but a cell may fail only when hot, or only now and then. So the
//! words are judged again here, beside what all of the card's tests found.

use std::collections::BTreeSet;

use fleet_proto::miscompare::Site;
use fleet_proto::{Miscompare, Miscompares, Test};

use crate::{Attempt, Target};

/// The records of a memory test cross the link too, so a very bad link can make up memory errors.
/// One that damages no more than this many words in all copies cannot make up two in one round.
const FEW_DAMAGED_WORDS: u64 = 8;

/// Whether copies arrived damaged, and bad memory on the card does not explain it.
pub(super) fn link_is_at_fault(target: &Target<'_>) -> bool {
    let all_rounds = target.attempts().flat_map(|attempt| &attempt.errors);
    let rounds: Vec<&Miscompares> = all_rounds.collect();

    if !has_damage_that_matches_no_bad_cell(&rounds) {
        return false;
    }
    let has_bad_memory = rounds.iter().any(|round| bad_cells(round).count() > 1);
    let counts = target.attempts().map(count_damaged_words);
    let is_damage_rare = counts.fold(0, u64::saturating_add) <= FEW_DAMAGED_WORDS;
    let memory_explains_it = has_bad_memory && is_damage_rare;
    !memory_explains_it
}

/// Whether the worker found damaged copies while it set the card up, and so ran no test.
pub(super) fn was_stopped_by_a_damaged_copy(attempt: &Attempt) -> bool {
    attempt.total().checked == 0 && count_damaged_words(attempt) > 0
}

/// The wrong words of a copy, which the worker put down to the link.
fn damaged_words(round: &Miscompares) -> impl Iterator<Item = &Miscompare> {
    let samples = round.samples.iter();
    samples.filter(|sample| sample.site() == Site::Link)
}

/// The wrong words that the card found by itself in its memory.
fn bad_cells(round: &Miscompares) -> impl Iterator<Item = &Miscompare> {
    let samples = round.samples.iter();
    samples.filter(|sample| sample.is_bad_cell())
}

/// How many wrong words its copies had, if any of them was put down to the link.
fn count_damaged_words(attempt: &Attempt) -> u64 {
    let mut described: u64 = 0;
    for round in &attempt.errors {
        if damaged_words(round).next().is_some() {
            described = described.saturating_add(round.total);
        }
    }
    if described == 0 {
        return 0;
    }
    // Only a test's first failed rounds are described. Its tally counts the later ones too.
    let counted = attempt.tally(Test::Copy).map_or(0, |tally| tally.wrong);
    described.max(counted)
}

/// Addresses are not compared, because the data of a copy moves on with each trip. So one cell
/// spoils several of its words, all in the same bits.
fn has_damage_that_matches_no_bad_cell(rounds: &[&Miscompares]) -> bool {
    let cells = rounds.iter().flat_map(|round| bad_cells(round));
    let bad_bits: BTreeSet<u64> = cells.map(Miscompare::flipped_bits).collect();
    let mut damaged = rounds.iter().flat_map(|round| damaged_words(round));
    damaged.any(|word| !bad_bits.contains(&word.flipped_bits()))
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    /// Checks what a card is blamed for, after these errors in its first test and in its retest.
    #[track_caller]
    fn blames(first: &str, retest: &str, code: &str) {
        let control = "a/gpu1 ok; a/gpu1 control:a/gpu0";
        let log = format!("a/gpu0 {first}; a/gpu0 retest {retest}; {control}");
        check(&log, &format!("{code} a/gpu0"), "fail pass");
    }

    /// That many wrong words in a copy, each in another bit.
    fn scattered_damage(words: u32) -> String {
        (0..words).map(|bit| format!("copied:{bit} ")).collect()
    }

    #[test]
    fn a_cell_that_comes_and_goes_is_not_taken_for_a_bad_link() {
        // The card cools while its retest starts, so the copy meets the cell and the march does not.
        blames("flip:9 flip:9 flip:9", "copied:9", "memory-stuck-bit");
        blames("copied:9", "flip:9", "memory-stuck-bit");
        blames("copied:9 flip:9", "copied:9", "memory-stuck-bit");
    }

    #[test]
    fn one_cell_explains_any_number_of_words_that_are_wrong_in_its_bit() {
        blames("flip:9", &"copied:9 ".repeat(32), "memory-stuck-bit");
    }

    #[test]
    fn memory_that_fails_anywhere_explains_a_few_wrong_words_in_copies() {
        blames("flip:40 flip:50", &scattered_damage(8), "memory-errors");
    }

    #[test]
    fn a_lone_card_fails_for_its_memory_though_a_copy_ended_its_retest() {
        let first = "flip:8 flip:16 flip:24 flip:32 flip:40 checked:1000000";
        let log = format!("a/gpu0 {first}; a/gpu0 retest copied:8 idle");
        check(&log, "memory-errors a/gpu0", "fail");
    }

    #[test]
    fn damage_in_rounds_that_were_only_counted_is_not_rare() {
        let memory = "flip:40 flip:50";
        blames("copied:3 copy-errors:8", memory, "memory-errors");
        blames("copied:3 copy-errors:300", memory, "pcie-damages-copies");
    }

    #[test]
    fn a_link_is_blamed_if_the_memory_is_sound() {
        blames("copied:3", "copied:40", "pcie-damages-copies");
        blames("sm:3", "copied:40", "pcie-damages-copies");
    }

    #[test]
    fn records_that_a_bad_link_may_have_garbled_do_not_condemn_the_memory() {
        blames("flip:40", "copied:3", "pcie-damages-copies");
        blames("flip:3", "copied:3 copied:4", "pcie-damages-copies");
        blames("garbled:8 garbled:16", "copied:17", "pcie-damages-copies");
        let many = scattered_damage(9);
        blames("flip:40 flip:50", &many, "pcie-damages-copies");
    }
}
