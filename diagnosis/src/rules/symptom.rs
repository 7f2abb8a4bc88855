//! Reads the pattern in a device's wrong values, which tells the part that is at fault.

use std::collections::BTreeSet;

use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::{Miscompare, Test, text};

use super::host_copies;
use super::stats::majority;
use crate::{Attempt, Code, Component, Target};

/// Errors at more addresses than this are not just a few bad cells.
const FEW_CELLS: usize = 4;
/// Memory serves as its own control while at least this many words are right for each wrong one.
const RIGHT_WORDS_PER_WRONG_ONE: u64 = 1000;
/// Errors keep to a few SMs or cores if they name at most one in this many.
const ONE_IN_FOR_FEW_UNITS: usize = 4;

/// What is wrong with a device.
pub(super) struct Symptom {
    /// The code that it gets if it recurs.
    pub(super) code: Code,
    pub(super) component: Component,
    /// A sentence without its full stop, so that a rule can continue it.
    pub(super) summary: String,
    /// The errors keep to a few addresses, one bit or a few units. The rest of the device then
    /// shows that the software works, and no other control is needed.
    pub(super) is_localised: bool,
}

/// The wrong values that were kept from all of a device's tests.
fn samples_of<'a>(target: &Target<'a>) -> Vec<&'a Miscompare> {
    target.attempts().flat_map(Attempt::samples).collect()
}

fn those<'a>(
    samples: &[&'a Miscompare],
    is_wanted: impl Fn(&Miscompare) -> bool,
) -> Vec<&'a Miscompare> {
    let all = samples.iter().copied();
    all.filter(|sample| is_wanted(sample)).collect()
}

fn distinct<T: Ord>(samples: &[&Miscompare], key: impl Fn(&Miscompare) -> T) -> BTreeSet<T> {
    samples.iter().map(|sample| key(sample)).collect()
}

fn count_addresses(samples: &[&Miscompare]) -> usize {
    distinct(samples, |sample| sample.offset).len()
}

/// The one bit that is flipped in every wrong word of a device's memory.
pub(super) fn only_bit(target: &Target<'_>) -> Option<u32> {
    bit_of_all(&those(&samples_of(target), Miscompare::is_bad_cell))
}

fn bit_of_all(samples: &[&Miscompare]) -> Option<u32> {
    let flips = distinct(samples, Miscompare::flipped_bits);
    let flip = flips.first()?;
    (flips.len() == 1 && flip.is_power_of_two()).then(|| flip.trailing_zeros())
}

/// Whether a later test went wrong at the very address or unit that the first bad one did.
pub(super) fn recurs_in_place(target: &Target<'_>) -> bool {
    if !of(target).is_localised {
        return false;
    }
    let place = |sample: &Miscompare| match sample.site() {
        Site::Compute => (sample.offset, sample.unit),
        _ => (sample.offset, None),
    };
    let first = target.first_trouble().into_iter();
    let first_places: BTreeSet<_> = first.flat_map(Attempt::samples).map(place).collect();
    [Purpose::Retest, Purpose::Together]
        .into_iter()
        .filter_map(|purpose| target.attempt(purpose))
        .flat_map(Attempt::samples)
        .any(|sample| first_places.contains(&place(sample)))
}

/// The pattern in all of a device's wrong values.
pub(super) fn of(target: &Target<'_>) -> Symptom {
    if host_copies::link_is_at_fault(target) {
        let summary = "Copies between the host and the card arrive damaged, and no fault of its \
                       memory explains that";
        return Symptom {
            code: Code::PcieDamagesCopies,
            component: Component::Pcie,
            summary: summary.into(),
            is_localised: true,
        };
    }
    // Wrong words in copies are left out from here on. The memory's own records say more.
    let samples = samples_of(target);
    let memory = those(&samples, |sample| sample.site() == Site::Memory);
    let compute = those(&samples, |sample| sample.site() == Site::Compute);

    // An SM that gets integers wrong also gets the addresses and data of every other test wrong.
    let integers = those(&compute, |sample| sample.part() == Test::Int);
    let of_integers = of_compute(target, &integers);
    if of_integers.is_localised {
        return of_integers;
    }

    // If one SM read all the wrong words, at many addresses, and also miscomputes, it is at fault.
    let readers = distinct(&memory, |sample| sample.unit);
    let miscomputers = distinct(&compute, |sample| sample.unit);
    let is_one_bad_reader =
        readers.len() == 1 && readers == miscomputers && count_addresses(&memory) > FEW_CELLS;
    if memory.is_empty() || is_one_bad_reader {
        of_compute(target, &compute)
    } else {
        of_memory(target, &memory)
    }
}

/// `samples` must not be empty.
fn of_memory(target: &Target<'_>, samples: &[&Miscompare]) -> Symptom {
    let intact = those(samples, |sample| !sample.is_garbled);
    let samples = if intact.is_empty() { samples } else { &intact };
    let (code, summary) = memory_pattern(target, samples);

    let mut tested = target
        .attempts()
        .filter(|attempt| !host_copies::was_stopped_by_a_damaged_copy(attempt));
    let are_rare = tested.all(|attempt| {
        let total = attempt.total();
        total.wrong <= total.checked / RIGHT_WORDS_PER_WRONG_ONE
    });
    let is_localised = are_rare
        || bad_address_bit(samples).is_some()
        || bit_of_all(samples).is_some()
        || count_addresses(samples) <= FEW_CELLS;
    let component = match target.gpu {
        Some(_) => Component::Memory,
        None => Component::HostMemory,
    };
    Symptom {
        code,
        component,
        summary,
        is_localised,
    }
}

/// The code and the summary of the first pattern that fits.
fn memory_pattern(target: &Target<'_>, samples: &[&Miscompare]) -> (Code, String) {
    if samples.iter().all(|sample| sample.is_garbled) {
        let summary = "Memory returns wrong data, which also overwrote the record of its address";
        return (Code::MemoryErrors, summary.into());
    }
    if let Some(bit) = bad_address_bit(samples) {
        let summary = format!("Addresses that differ in bit {bit} reach the same words");
        return (Code::MemoryAddressLine, summary);
    }

    let first = samples[0];
    let addresses = count_addresses(samples);
    let place = if addresses == 1 {
        format!("at one address (offset {:#x})", first.offset)
    } else {
        format!("at {addresses} or more addresses")
    };
    let one_bit = bit_of_all(samples);
    if let Some(bit) = one_bit
        && addresses == 1
        && fails_only_after_a_wait(target)
    {
        let summary = format!("Bit {bit} {place} loses its value when it is left alone");
        return (Code::MemoryWeakCell, summary);
    }
    for sample in samples {
        if let Some(other) = sample.data_of_offset {
            let offset = sample.offset;
            let summary =
                format!("Offset {offset:#x} returns what was written to offset {other:#x}");
            return (Code::MemoryAddressAlias, summary);
        }
    }
    let flips_one_way = distinct(samples, |sample| sample.got & !sample.expected != 0).len() == 1;
    match one_bit {
        Some(bit) if addresses == 1 && flips_one_way => {
            let value = (first.got >> bit) & 1;
            let summary = format!("Bit {bit} reads {value} {place}");
            (Code::MemoryStuckBit, summary)
        }
        Some(bit) if addresses > FEW_CELLS => {
            (Code::MemoryDataLine, format!("Bit {bit} is wrong {place}"))
        }
        _ => {
            let summary = format!("Memory returns wrong data {place}");
            (Code::MemoryErrors, summary)
        }
    }
}

/// The address bit that makes no difference, if many addresses return the data of another.
///
/// Offsets count from the memory under test, not from the card's, so a bad address line shows as a
/// distance. Most samples decide it, since the distance differs where two allocations meet.
fn bad_address_bit(samples: &[&Miscompare]) -> Option<u32> {
    let aliased = those(samples, |sample| sample.data_of_offset.is_some());
    let distances = aliased
        .iter()
        .filter_map(|sample| Some(sample.data_of_offset?.abs_diff(sample.offset)));
    let distance = majority(distances)?;
    let is_line = distance.is_power_of_two() && count_addresses(&aliased) > FEW_CELLS;
    is_line.then(|| distance.trailing_zeros())
}

fn fails_only_after_a_wait(target: &Target<'_>) -> bool {
    let errors = target.attempts().flat_map(|attempt| &attempt.errors);
    let failed_tests: BTreeSet<_> = errors.map(|errors| errors.test()).collect();
    failed_tests == BTreeSet::from([Test::Retention])
}

fn of_compute(target: &Target<'_>, samples: &[&Miscompare]) -> Symptom {
    // A matrix product passes through several SMs and a vote through one, so votes are the surer.
    let voted = those(samples, |sample| sample.part() != Test::Unspecified);
    let samples = if voted.is_empty() { samples } else { &voted };
    let parts = Vec::from_iter(distinct(samples, |sample| sample.part().unit())).join(", ");
    let (noun, component) = match target.gpu {
        Some(_) => ("SM", Component::Compute),
        None => ("Core", Component::Cpu),
    };

    let mentions: Vec<u32> = samples.iter().filter_map(|sample| sample.unit).collect();
    let bad_units: BTreeSet<u32> = mentions.iter().copied().collect();
    let mut attempts = target.attempts();
    let coverage = attempts.find_map(|attempt| attempt.coverage.as_ref());
    let all_units = coverage.map_or(0, |coverage| coverage.units) as usize;
    let most_bad_units = (all_units / ONE_IN_FOR_FEW_UNITS).max(1);
    let are_few = all_units > 1 && (1..=most_bad_units).contains(&bad_units.len());
    // Rare errors on any unit also name few units, but not the same ones twice.
    let wander = mentions.len() > 1 && mentions.len() < 2 * bad_units.len();
    if !are_few || wander {
        return Symptom {
            code: Code::WrongResults,
            component: if bad_units.is_empty() {
                Component::Device
            } else {
                component
            },
            summary: format!("It computes wrong {parts} results"),
            is_localised: false,
        };
    }

    let numbers: Vec<_> = bad_units.iter().map(u32::to_string).collect();
    let who_computes = match &numbers[..] {
        [only] => format!("{noun} {only} computes"),
        several => format!("{noun}s {} compute", several.join(", ")),
    };
    let others = text::count(all_units - bad_units.len(), "other");
    Symptom {
        code: Code::ComputeBadUnit,
        component,
        summary: format!("{who_computes} wrong {parts} results, unlike the {others}"),
        is_localised: true,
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
