//! Reads the pattern in a device's wrong values.

use std::collections::BTreeSet;

use fleet_proto::miscompare::Site;
use fleet_proto::{Miscompare, Test, text};

use crate::codes::{self, Code};
use crate::{Component, Target};

/// More addresses than this are not a bad cell or two.
const FEW_CELLS: usize = 4;
/// Memory is its own control while at least this many words are right for each wrong one.
const RIGHT_WORDS_A_WRONG_ONE: u64 = 1000;

pub struct Symptom {
    pub code: Code,
    pub component: Component,
    pub summary: String,
    /// The errors keep to a few addresses, one bit or a few units, so the rest of the device is their control.
    pub localised: bool,
}

fn distinct<T: Ord>(samples: &[&Miscompare], key: impl Fn(&Miscompare) -> T) -> BTreeSet<T> {
    samples.iter().map(|sample| key(sample)).collect()
}

/// The one bit that every wrong word of its memory has flipped.
pub fn only_bit(target: &Target<'_>) -> Option<u32> {
    let samples = target.attempts().flat_map(|attempt| attempt.samples());
    let of_memory: Vec<_> = samples
        .filter(|sample| sample.site() == Site::Memory && !sample.is_garbled)
        .collect();
    bit_of_all(&of_memory)
}

fn bit_of_all(samples: &[&Miscompare]) -> Option<u32> {
    let flips = distinct(samples, |sample| sample.expected ^ sample.got);
    flips
        .first()
        .filter(|flip| flips.len() == 1 && flip.is_power_of_two())
        .map(|flip| flip.trailing_zeros())
}

pub fn of(target: &Target<'_>) -> Symptom {
    let samples = target.attempts().flat_map(|attempt| attempt.samples());
    let (of_link, others): (Vec<&Miscompare>, Vec<&Miscompare>) =
        samples.partition(|sample| sample.site() == Site::Link);
    if !of_link.is_empty() {
        let summary =
            "Copies between the host and the card arrive damaged, while its own memory is sound"
                .into();
        return Symptom {
            code: codes::PCIE_DAMAGES_COPIES,
            component: Component::Pcie,
            summary,
            localised: true,
        };
    }
    let (memory, compute): (Vec<&Miscompare>, Vec<&Miscompare>) = others
        .into_iter()
        .partition(|sample| sample.site() == Site::Memory);
    // An SM that gets integers wrong gets the addresses and the data of every other test wrong too.
    let integers: Vec<_> = compute
        .iter()
        .copied()
        .filter(|sample| sample.part() == Test::Int)
        .collect();
    if let Some(symptom) = Some(of_compute(target, &integers)).filter(|it| it.localised) {
        return symptom;
    }
    // Memory errors at many addresses, all read by the one SM that also miscomputes, are that SM's.
    let readers = distinct(&memory, |sample| sample.unit);
    let computers = distinct(&compute, |sample| sample.unit);
    let one_reader = readers.len() == 1
        && readers == computers
        && distinct(&memory, |sample| sample.offset).len() > FEW_CELLS;
    if memory.is_empty() || one_reader {
        of_compute(target, &compute)
    } else {
        of_memory(target, &memory)
    }
}

fn of_memory(target: &Target<'_>, samples: &[&Miscompare]) -> Symptom {
    let intact: Vec<_> = samples
        .iter()
        .copied()
        .filter(|sample| !sample.is_garbled)
        .collect();
    let samples = if intact.is_empty() { samples } else { &intact };
    let offsets = distinct(samples, |sample| sample.offset);
    let one_bit = bit_of_all(samples);
    let values = distinct(samples, |sample| sample.got & !sample.expected != 0);
    let alias = samples
        .iter()
        .find_map(|sample| Some((sample.offset, sample.data_of_offset?)));
    let aliased: Vec<_> = samples
        .iter()
        .copied()
        .filter(|sample| sample.data_of_offset.is_some())
        .collect();
    // Offsets count from the memory under test, and not from the card's, so a line shows as a distance.
    // Where one allocation meets the next, the distance is another.
    let distance = |sample: &&Miscompare| {
        sample
            .data_of_offset
            .map_or(0, |other| other.abs_diff(sample.offset))
    };
    let line = super::majority(aliased.iter().map(distance)).filter(|it| {
        it.is_power_of_two() && distinct(&aliased, |sample| sample.offset).len() > FEW_CELLS
    });
    let failed_tests = target
        .attempts()
        .flat_map(|attempt| &attempt.errors)
        .map(|errors| errors.test());
    let only_after_a_wait = failed_tests.collect::<BTreeSet<_>>() == [Test::Retention].into();
    let (code, summary) = match (alias, one_bit, offsets.len()) {
        _ if samples.iter().all(|sample| sample.is_garbled) => (
            codes::MEMORY_ERRORS,
            "Memory returns wrong data, and overwrote the record of where".into(),
        ),
        _ if line.is_some() => (
            codes::MEMORY_ADDRESS_LINE,
            format!(
                "Addresses that differ in bit {} reach the same words",
                line.map_or(0, |it| it.trailing_zeros())
            ),
        ),
        (_, Some(bit), 1) if only_after_a_wait => (
            codes::MEMORY_WEAK_CELL,
            format!(
                "Bit {bit} at one address (offset {:#x}) loses its value when it is left alone",
                samples[0].offset
            ),
        ),
        (Some((offset, other)), ..) => (
            codes::MEMORY_ADDRESS_ALIAS,
            format!("Offset {offset:#x} returns what was written to offset {other:#x}"),
        ),
        (_, Some(bit), 1) if values.len() == 1 => (
            codes::MEMORY_STUCK_BIT,
            format!(
                "Bit {bit} reads {} at one address (offset {:#x})",
                samples[0].got >> bit & 1,
                samples[0].offset
            ),
        ),
        (_, Some(bit), many) if many > FEW_CELLS => (
            codes::MEMORY_DATA_LINE,
            format!("Bit {bit} is wrong at {many} or more addresses"),
        ),
        (_, _, 1) => (
            codes::MEMORY_ERRORS,
            format!(
                "Memory returns wrong data at one address (offset {:#x})",
                samples[0].offset
            ),
        ),
        (_, _, many) => (
            codes::MEMORY_ERRORS,
            format!("Memory returns wrong data at {many} or more addresses"),
        ),
    };
    let rare = target
        .attempts()
        .map(|attempt| attempt.total())
        .all(|total| total.wrong <= total.checked / RIGHT_WORDS_A_WRONG_ONE);
    let component = if target.gpu.is_some() {
        Component::Memory
    } else {
        Component::HostMemory
    };
    Symptom {
        code,
        component,
        summary,
        localised: rare || line.is_some() || one_bit.is_some() || offsets.len() <= FEW_CELLS,
    }
}

fn of_compute(target: &Target<'_>, samples: &[&Miscompare]) -> Symptom {
    // A product passes through several SMs and a ballot through one, so a vote's word is the surer.
    let voted: Vec<_> = samples
        .iter()
        .copied()
        .filter(|sample| sample.part() != Test::Unspecified)
        .collect();
    let samples = if voted.is_empty() { samples } else { &voted };
    let units: BTreeSet<u32> = samples.iter().filter_map(|sample| sample.unit).collect();
    let all = target
        .attempts()
        .find_map(|attempt| attempt.coverage.as_ref())
        .map_or(0, |coverage| coverage.units) as usize;
    let (noun, component) = if target.gpu.is_some() {
        ("SM", Component::Compute)
    } else {
        ("Core", Component::Cpu)
    };
    let parts = distinct(samples, |sample| sample.part().unit())
        .into_iter()
        .collect::<Vec<_>>()
        .join(", ");
    // Rare errors on any unit also name few units, but not the same ones twice.
    let named = samples
        .iter()
        .filter(|sample| sample.unit.is_some())
        .count();
    if units.is_empty()
        || units.len() > (all / 4).max(1)
        || all < 2
        || (named > 1 && named < 2 * units.len())
    {
        let component = if units.is_empty() {
            Component::Device
        } else {
            component
        };
        return Symptom {
            code: codes::WRONG_RESULTS,
            component,
            summary: format!("It computes wrong {parts} results"),
            localised: false,
        };
    }
    let names = units
        .iter()
        .map(u32::to_string)
        .collect::<Vec<_>>()
        .join(", ");
    let (plural, verb) = if units.len() == 1 {
        ("", "computes")
    } else {
        ("s", "compute")
    };
    let others = text::count(all - units.len(), "other");
    let summary =
        format!("{noun}{plural} {names} {verb} wrong {parts} results, unlike the {others}");
    Symptom {
        code: codes::COMPUTE_BAD_UNIT,
        component,
        summary,
        localised: true,
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn the_pattern_names_the_part() {
        let twice = |errors: &str, code: &str| {
            check(
                &format!(
                    "a/gpu0 {errors}; a/gpu0 retest {errors}; a/gpu1 ok; a/gpu1 control:a/gpu0"
                ),
                &format!("{code} a/gpu0"),
                "fail pass",
            );
        };
        twice("bit:64", "memory-stuck-bit");
        twice("alias:64", "memory-address-alias");
        twice("bit:8 bit:16 bit:24 bit:32 bit:40", "memory-data-line");
        twice("garbage:64", "memory-errors");
        twice("garbled:64", "memory-errors");
        twice("garbled:8 bit:64", "memory-stuck-bit");
        twice("sm:3", "compute-bad-unit");
        twice("sm:1 sm:2 sm:3 sm:4 sm:5 sm:6 sm:7 sm:8", "wrong-results");
        twice("bit:64 sm:3 sm:9", "memory-stuck-bit");
        twice(
            "sm:0 garbage:8 garbage:16 garbage:24 garbage:32 garbage:40",
            "compute-bad-unit",
        );
    }
}
