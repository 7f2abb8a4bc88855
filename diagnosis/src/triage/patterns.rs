//! Conclusions that no single line gives.

use std::collections::{BTreeMap, BTreeSet};

use super::context::Context;
use super::item::{Item, earliest};
use super::meanings::{KERNEL_FAULT_XIDS, Meanings, Weight, xid_of};

/// Two buggy programs can share a card by chance.
const PROGRAMS_THAT_BLAME_A_CARD: usize = 3;

/// A suite of tests that share one bug faults within this long.
const ONE_SITTING_MS: i64 = 5 * 60 * 1000;
const PYTHON_NAMES: [&str; 6] = ["python", "pt_", "ray::", "VLLM::", "sglang::", "ipykernel"];

/// A conclusion, and the clues that it rests on.
pub type Derived<'a> = (Item<'a>, Vec<Item<'a>>);

fn conclude<'a>(meanings: &Meanings, code: &str, grounds: Vec<&Item<'a>>) -> Option<Derived<'a>> {
    Some((
        grounds.last()?.meaning(meanings.get(code))?,
        grounds.into_iter().cloned().collect(),
    ))
}

/// What the faults of kernels follow, over all the time that the logs cover.
pub fn what_xids_follow<'a>(meanings: &Meanings, items: &[Item<'a>]) -> Option<Derived<'a>> {
    let faults: Vec<_> = items
        .iter()
        .filter(|item| xid_of(item.clue).is_some_and(|xid| KERNEL_FAULT_XIDS.contains(&xid)))
        .collect();
    let mut programs = BTreeMap::<_, BTreeSet<_>>::new();
    let mut cards = BTreeMap::<_, BTreeSet<_>>::new();
    for fault in faults.iter().filter(|fault| !fault.clue.program.is_empty()) {
        // python3.11 and pt_main_thread may be one program, or any number.
        let name = &*fault.clue.program;
        let program = if PYTHON_NAMES.iter().any(|start| name.starts_with(start)) {
            "python"
        } else {
            name
        };
        programs.entry(fault.card()).or_default().insert(program);
        cards.entry(program).or_default().insert(fault.card());
    }
    let own_programs = |card| {
        programs[card]
            .iter()
            .filter(|program| cards[*program].len() == 1)
            .count()
    };
    let suspects: Vec<_> = programs
        .keys()
        .filter(|card| own_programs(*card) >= PROGRAMS_THAT_BLAME_A_CARD)
        .collect();
    if let [suspect] = suspects[..] {
        let own: Vec<_> = faults
            .into_iter()
            .filter(|fault| fault.card() == *suspect)
            .collect();
        let spread = own.iter().any(|fault| {
            fault
                .ms_after(own[0])
                .is_none_or(|gap| gap.abs() > ONE_SITTING_MS)
        });
        return conclude(meanings, "xid-follows-card", own).filter(|_| spread);
    }
    // One broken card or link makes a job's other ranks fault too.
    let one_program =
        cards.len() == 1 && programs.len() > 1 && !items.iter().any(Item::is_hardware);
    conclude(meanings, "xid-follows-program", faults).filter(|_| one_program)
}

/// A halt of the firmware and dead sensors are each ambiguous. On one card together they are not.
pub fn dead_firmware<'a>(meanings: &Meanings, items: &[Item<'a>]) -> Option<Derived<'a>> {
    let halts: BTreeMap<_, _> = items
        .iter()
        .filter(|item| matches!(xid_of(item.clue), Some(59 | 61 | 62)))
        .map(|item| (item.card().1, item))
        .collect();
    let both = |sensors| Some(vec![sensors, *halts.get(Item::card(sensors).1)?]);
    conclude(
        meanings,
        "card-stopped-answering",
        items
            .iter()
            .filter(|item| item.is("sensor-error"))
            .find_map(both)?,
    )
}

/// The loss stopped being finite, did not recover, and then a kernel faulted.
pub fn bad_numbers_first<'a>(
    meanings: &Meanings,
    items: &[Item<'a>],
    crash: &Item<'a>,
) -> Option<Derived<'a>> {
    let recovered = |loss: &Item<'_>| super::relevance::got_over(loss, &[]);
    let before = |item: &&Item<'a>| item.same_log(crash) && item.precedes(crash);
    let loss = items
        .iter()
        .filter(before)
        .find(|item| item.meaning.role == Weight::Precursor && !recovered(item))?;
    let warning = items
        .iter()
        .filter(before)
        .find(|item| item.is("numeric-warning"));
    let first = earliest(warning.into_iter().chain([loss]))?;
    let grounds = warning.into_iter().chain([loss, crash]).cloned().collect();
    Some((
        first.meaning(meanings.get("numbers-went-bad-first"))?,
        grounds,
    ))
    .filter(|_| crash.is("gpu-fault"))
}

/// A stress test that fails every card may be at fault itself.
pub fn doubt_uniform_stress_failures(
    meanings: &Meanings,
    context: &Context<'_>,
    items: &mut [Item<'_>],
) {
    let mut failed = BTreeMap::<_, BTreeSet<_>>::new();
    for item in items.iter().filter(|item| item.is("stress-test-failed")) {
        failed
            .entry(&*item.log.name)
            .or_default()
            .extend(item.clue.gpu);
    }
    for item in items
        .iter_mut()
        .filter(|item| item.is("stress-test-failed"))
    {
        if failed[&*item.log.name].len() > 1 && !context.stress_passed(item.log) {
            item.meaning = meanings
                .get("stress-test-failed-everywhere")
                .unwrap_or(&item.meaning)
                .clone();
        }
    }
}
