//! A card's memory as one process sees it, with its faults.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::Instant;

use memmap2::MmapMut;

use crate::fault::Kind;

const UNIT: u64 = 512;
/// Allocations lie this far apart, so that an overrun reaches no neighbour.
const STRIDE_BITS: u32 = 38;
const FIRST_ADDRESS: u64 = 0x7f00_0000_0200;

pub struct DeviceMemory {
    cells: MmapMut,
    allocations: Vec<Range<usize>>,
    first_free: usize,
    /// The faults that act just now, and the words that they touch.
    faults: Vec<Kind>,
    faulty_words: Vec<usize>,
    /// The word with an uncorrectable error, and the address bits that are stuck at 0.
    poisoned: Option<usize>,
    dead_lines: usize,
    /// When each weak cell was last written.
    written: HashMap<usize, Instant>,
    random: fastrand::Rng,
}

impl DeviceMemory {
    /// The context takes the lowest 2%, and others hold `taken` bytes above it.
    pub fn new(bytes: u64, taken: u64, seed: u64) -> io::Result<Self> {
        let first_free = (bytes / 50 + taken).next_multiple_of(UNIT).min(bytes) as usize;
        let cells = MmapMut::map_anon(bytes as usize)?;
        let random = fastrand::Rng::with_seed(seed);
        Ok(Self {
            cells,
            allocations: Vec::new(),
            first_free,
            faults: Vec::new(),
            faulty_words: Vec::new(),
            poisoned: None,
            dead_lines: 0,
            written: HashMap::new(),
            random,
        })
    }

    pub fn free_and_total(&self) -> (usize, usize) {
        (self.cells.len() - self.first_free, self.cells.len())
    }

    pub fn held(&self) -> u64 {
        self.allocations
            .iter()
            .map(|cells| cells.len() as u64)
            .sum()
    }

    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        let end = bytes
            .checked_next_multiple_of(UNIT as usize)?
            .checked_add(self.first_free)?;
        self.random.fill(self.cells.get_mut(self.first_free..end)?);
        self.allocations
            .push(self.first_free..self.first_free + bytes);
        self.first_free = end;
        Some(FIRST_ADDRESS + ((self.allocations.len() as u64 - 1) << STRIDE_BITS))
    }

    pub fn set_faults(&mut self, faults: impl Iterator<Item = Kind>) {
        self.faults = faults.collect();
        let places = self.faults.iter().flat_map(|fault| match *fault {
            Kind::StuckBit { at, .. }
            | Kind::CoupledBits { at, .. }
            | Kind::WeakCell { at, .. } => Some(at),
            Kind::AddressAlias { victim, .. } => Some(victim),
            _ => None,
        });
        self.faulty_words = places.map(|share| self.word_at(share)).collect();
        self.poisoned = None;
        self.dead_lines = 0;
        for fault in &self.faults {
            match *fault {
                Kind::EccUncorrected { at } => self.poisoned = Some(self.word_at(at)),
                Kind::AddressLine { bit } => self.dead_lines |= 1 << bit,
                _ => {}
            }
        }
    }

    #[inline(always)]
    pub fn is_poisoned(&self, address: u64, bytes: usize) -> bool {
        self.poisoned.is_some_and(|word| {
            self.translate(address, bytes)
                .is_some_and(|cells| cells.start < 8 * word + 8 && 8 * word < cells.end)
        })
    }

    fn word_at(&self, share: f64) -> usize {
        let words = self.cells.len() / 8;
        ((share * words as f64) as usize).min(words.saturating_sub(1))
    }

    /// The byte and the mask of a bit within the word at `share`.
    fn bit_at(&self, share: f64, bit: u8) -> (usize, u8) {
        (
            8 * self.word_at(share) + usize::from(bit / 8),
            1 << (bit % 8),
        )
    }

    #[inline(always)]
    fn translate(&self, address: u64, bytes: usize) -> Option<Range<usize>> {
        let from_first = address.checked_sub(FIRST_ADDRESS)?;
        let cells = self.allocations.get((from_first >> STRIDE_BITS) as usize)?;
        let start = cells.start + (from_first & ((1 << STRIDE_BITS) - 1)) as usize;
        (bytes <= cells.end.checked_sub(start)?).then(|| start..start + bytes)
    }

    #[inline(always)]
    fn is_sound(&self, cells: &Range<usize>) -> bool {
        self.dead_lines == 0
            && self
                .faulty_words
                .iter()
                .all(|word| 8 * word + 8 <= cells.start || cells.end <= 8 * word)
    }

    #[inline(always)]
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let Some(cells) = self.translate(address, into.len()) else {
            return false;
        };
        if self.is_sound(&cells) {
            into.copy_from_slice(&self.cells[cells]);
        } else {
            into.iter_mut()
                .zip(cells)
                .for_each(|(byte, cell)| *byte = self.read_faulty(cell));
        }
        true
    }

    #[inline(always)]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        let Some(cells) = self.translate(address, bytes.len()) else {
            return false;
        };
        if self.is_sound(&cells) {
            self.cells[cells].copy_from_slice(bytes);
        } else {
            bytes
                .iter()
                .zip(cells)
                .for_each(|(byte, cell)| self.write_faulty(cell, *byte));
        }
        true
    }

    fn reached(&self, cell: usize) -> usize {
        self.faults
            .iter()
            .fold(cell & !self.dead_lines, |cell, fault| match *fault {
                Kind::AddressAlias { at, victim } if cell / 8 == self.word_at(victim) => {
                    8 * self.word_at(at) + cell % 8
                }
                _ => cell,
            })
    }

    #[cold]
    fn read_faulty(&self, cell: usize) -> u8 {
        let cell = self.reached(cell);
        self.faults
            .iter()
            .fold(self.cells[cell], |byte, fault| match *fault {
                Kind::StuckBit { at, bit, value } => match self.bit_at(at, bit) {
                    (stuck, mask) if stuck == cell => byte & !mask | (mask * value),
                    _ => byte,
                },
                Kind::WeakCell { at, bit, hold_ms } => match self.bit_at(at, bit) {
                    (weak, mask)
                        if weak == cell
                            && self
                                .written
                                .get(&cell)
                                .is_some_and(|at| at.elapsed().as_millis() > hold_ms.into()) =>
                    {
                        byte & !mask
                    }
                    _ => byte,
                },
                _ => byte,
            })
    }

    #[cold]
    fn write_faulty(&mut self, cell: usize, byte: u8) {
        let cell = self.reached(cell);
        let risen = !std::mem::replace(&mut self.cells[cell], byte) & byte;
        for index in 0..self.faults.len() {
            if matches!(self.faults[index], Kind::WeakCell { at, bit, .. } if self.bit_at(at, bit).0 == cell)
            {
                self.written.insert(cell, Instant::now());
            }
            if let Kind::CoupledBits { at, victim, bit } = self.faults[index] {
                let (aggressor, mask) = self.bit_at(at, bit);
                let (victim, _) = self.bit_at(victim, bit);
                self.cells[victim] ^= if aggressor == cell { risen & mask } else { 0 };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 100 units, of which the context has two. Shares 0.5 and 0.75 are these offsets of the allocation.
    const HALF: u64 = 25_600 - 1024;
    const THREE_QUARTERS: u64 = 38_400 - 1024;

    fn words_after(fault: Kind, writes: &[(u64, u64)]) -> [u64; 2] {
        let mut memory = DeviceMemory::new(51_200, 0, 1).unwrap();
        let base = memory.allocate(memory.free_and_total().0).unwrap();
        assert!(memory.write(base, &[0; 50_176]));
        memory.set_faults([fault].into_iter());
        writes
            .iter()
            .for_each(|(offset, value)| assert!(memory.write(base + offset, &value.to_le_bytes())));
        [HALF, THREE_QUARTERS].map(|offset| {
            let mut word = [0; 8];
            assert!(memory.read(base + offset, &mut word));
            u64::from_le_bytes(word)
        })
    }

    #[test]
    fn each_fault_acts_at_its_place() {
        assert_eq!(
            words_after(
                Kind::StuckBit {
                    at: 0.5,
                    bit: 17,
                    value: 1
                },
                &[(HALF, 1)]
            ),
            [1 << 17 | 1, 0]
        );
        assert_eq!(
            words_after(
                Kind::StuckBit {
                    at: 0.75,
                    bit: 63,
                    value: 0
                },
                &[(THREE_QUARTERS, !0)]
            ),
            [0, !0 >> 1]
        );
        assert_eq!(
            words_after(
                Kind::AddressAlias {
                    at: 0.5,
                    victim: 0.75
                },
                &[(HALF, 1), (THREE_QUARTERS, 2)]
            ),
            [2, 2]
        );
        let coupled = Kind::CoupledBits {
            at: 0.5,
            victim: 0.75,
            bit: 9,
        };
        assert_eq!(
            words_after(coupled, &[(HALF, 512), (HALF, 512), (HALF, 0)]),
            [0, 512]
        );
    }

    #[test]
    fn new_memory_is_garbage_and_ends_where_it_was_asked_to() {
        let mut memory = DeviceMemory::new(51_200, 0, 1).unwrap();
        let first = memory.allocate(100).unwrap();
        let second = memory.allocate(8).unwrap();
        let mut bytes = [0; 8];
        assert!(first > 1 << 32 && memory.read(first + 92, &mut bytes) && bytes != [0; 8]);
        assert!(
            !memory.read(first + 96, &mut bytes)
                && !memory.read(second - 8, &mut bytes)
                && !memory.read(0, &mut bytes)
        );
        assert_eq!(
            (
                memory.free_and_total().0,
                memory.allocate(49_153),
                memory.allocate(usize::MAX)
            ),
            (49_152, None, None)
        );
    }
}
