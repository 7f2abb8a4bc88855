//! A card's memory as one process sees it, with its faults.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::Instant;

use memmap2::MmapMut;

use crate::card::ALLOCATION_UNIT;
use crate::fault::Kind;

/// Allocations lie two to this power apart, so that an overrun reaches no neighbour.
const STRIDE_BITS: u32 = 38;
/// This is above 4 GiB, so that an address that is cut to 32 bits is caught.
const FIRST_ADDRESS: u64 = 0x7f00_0000_0200;

/// How much of a memory of that size a context takes for itself, which is 2%.
pub fn context_bytes(total_bytes: u64) -> u64 {
    total_bytes / 50
}

/// One bit of the memory.
#[derive(Clone, Copy)]
struct Bit {
    /// The index of its byte.
    cell: usize,
    mask: u8,
}

/// The memory of one context. A cell is one byte of it, and a word is eight cells.
pub struct DeviceMemory {
    cells: MmapMut,
    /// The cells of each allocation. Nothing is ever freed.
    allocations: Vec<Range<usize>>,
    first_free: usize,
    /// The faults that act just now.
    faults: Vec<Kind>,
    /// The words that those faults touch. An access to any other takes the fast path.
    faulty_words: Vec<usize>,
    /// The word with an uncorrectable error.
    poisoned: Option<usize>,
    /// The bits of an address that are stuck at 0.
    dead_lines: usize,
    /// When each weak cell was last written.
    written: HashMap<usize, Instant>,
    random: fastrand::Rng,
}

impl DeviceMemory {
    /// A memory of that size. The context takes the lowest part, and others hold `taken` bytes
    /// above that.
    pub fn new(bytes: u64, taken: u64, seed: u64) -> io::Result<Self> {
        let reserved = context_bytes(bytes) + taken;
        let first_free = reserved.next_multiple_of(ALLOCATION_UNIT).min(bytes) as usize;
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

    /// How much can still be allocated.
    pub fn free_bytes(&self) -> usize {
        self.cells.len() - self.first_free
    }

    /// The size of the card's scaled memory.
    pub fn total_bytes(&self) -> usize {
        self.cells.len()
    }

    /// How much this context has allocated.
    pub fn held_bytes(&self) -> u64 {
        self.allocations
            .iter()
            .map(|cells| cells.len() as u64)
            .sum()
    }

    /// Returns the address of that many bytes of garbage, or `None` if they do not fit.
    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        let end = bytes
            .checked_next_multiple_of(ALLOCATION_UNIT as usize)?
            .checked_add(self.first_free)?;
        self.random.fill(self.cells.get_mut(self.first_free..end)?);
        self.allocations
            .push(self.first_free..self.first_free + bytes);
        self.first_free = end;
        Some(FIRST_ADDRESS + ((self.allocations.len() as u64 - 1) << STRIDE_BITS))
    }

    /// Says which faults act from now on.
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

    /// Whether a load of these bytes meets an error that ECC cannot correct.
    #[inline(always)]
    pub fn is_poisoned(&self, address: u64, bytes: usize) -> bool {
        self.poisoned.is_some_and(|word| {
            self.translate(address, bytes)
                .is_some_and(|cells| cells.start < 8 * word + 8 && 8 * word < cells.end)
        })
    }

    /// The word that lies at that share of the memory.
    fn word_at(&self, share: f64) -> usize {
        let words = self.cells.len() / 8;
        ((share * words as f64) as usize).min(words.saturating_sub(1))
    }

    /// That bit of the word at `share`.
    fn bit_at(&self, share: f64, bit: u8) -> Bit {
        Bit {
            cell: 8 * self.word_at(share) + usize::from(bit / 8),
            mask: 1 << (bit % 8),
        }
    }

    /// The cells at an address, if they all lie in one allocation.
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

    /// Reads from an address, and says whether that was in bounds.
    #[inline(always)]
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let Some(cells) = self.translate(address, into.len()) else {
            return false;
        };
        if self.is_sound(&cells) {
            into.copy_from_slice(&self.cells[cells]);
        } else {
            for (byte, cell) in into.iter_mut().zip(cells) {
                *byte = self.read_faulty(cell);
            }
        }
        true
    }

    /// Writes to an address, and says whether that was in bounds.
    #[inline(always)]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        let Some(cells) = self.translate(address, bytes.len()) else {
            return false;
        };
        if self.is_sound(&cells) {
            self.cells[cells].copy_from_slice(bytes);
        } else {
            for (&byte, cell) in bytes.iter().zip(cells) {
                self.write_faulty(cell, byte);
            }
        }
        true
    }

    /// The cell that an access to `cell` really reaches.
    fn reached(&self, cell: usize) -> usize {
        let mut cell = cell & !self.dead_lines;
        for fault in &self.faults {
            if let Kind::AddressAlias { at, victim } = *fault
                && cell / 8 == self.word_at(victim)
            {
                cell = 8 * self.word_at(at) + cell % 8;
            }
        }
        cell
    }

    /// Whether a weak cell has gone unwritten for longer than it can hold its charge.
    fn has_decayed(&self, cell: usize, hold_ms: u64) -> bool {
        let written = self.written.get(&cell);
        written.is_some_and(|written| written.elapsed().as_millis() > hold_ms.into())
    }

    #[cold]
    fn read_faulty(&self, cell: usize) -> u8 {
        let cell = self.reached(cell);
        let mut byte = self.cells[cell];
        for fault in &self.faults {
            match *fault {
                Kind::StuckBit { at, bit, value } => {
                    let stuck = self.bit_at(at, bit);
                    if stuck.cell == cell {
                        byte = (byte & !stuck.mask) | (stuck.mask * value);
                    }
                }
                Kind::WeakCell { at, bit, hold_ms } => {
                    let weak = self.bit_at(at, bit);
                    if weak.cell == cell && self.has_decayed(cell, hold_ms) {
                        byte &= !weak.mask;
                    }
                }
                _ => {}
            }
        }
        byte
    }

    #[cold]
    fn write_faulty(&mut self, cell: usize, byte: u8) {
        let cell = self.reached(cell);
        let risen_bits = byte & !self.cells[cell];
        self.cells[cell] = byte;
        for fault in &self.faults {
            match *fault {
                Kind::WeakCell { at, bit, .. } if self.bit_at(at, bit).cell == cell => {
                    self.written.insert(cell, Instant::now());
                }
                Kind::CoupledBits { at, victim, bit } => {
                    let aggressor = self.bit_at(at, bit);
                    let victim = self.bit_at(victim, bit);
                    if aggressor.cell == cell {
                        self.cells[victim.cell] ^= risen_bits & aggressor.mask;
                    }
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is 100 units of allocation, of which the context takes two.
    const TOTAL: u64 = 51_200;
    const RESERVED: u64 = 1024;
    /// The offsets in the first allocation of the places 0.5 and 0.75.
    const HALF: u64 = TOTAL / 2 - RESERVED;
    const THREE_QUARTERS: u64 = TOTAL * 3 / 4 - RESERVED;

    /// The words at those two places, after writes that are pairs of an offset and a value.
    fn words_after(fault: Kind, writes: &[(u64, u64)]) -> [u64; 2] {
        let mut memory = DeviceMemory::new(TOTAL, 0, 1).unwrap();
        let zeroes = vec![0; memory.free_bytes()];
        let base = memory.allocate(zeroes.len()).unwrap();
        assert!(memory.write(base, &zeroes));
        memory.set_faults([fault].into_iter());
        for (offset, value) in writes {
            assert!(memory.write(base + offset, &value.to_le_bytes()));
        }
        [HALF, THREE_QUARTERS].map(|offset| {
            let mut word = [0; 8];
            assert!(memory.read(base + offset, &mut word));
            u64::from_le_bytes(word)
        })
    }

    #[test]
    fn each_fault_acts_at_its_place() {
        let stuck = |at, bit, value| Kind::StuckBit { at, bit, value };
        let words = words_after(stuck(0.5, 17, 1), &[(HALF, 1)]);
        assert_eq!(words, [1 << 17 | 1, 0]);
        let words = words_after(stuck(0.75, 63, 0), &[(THREE_QUARTERS, !0)]);
        assert_eq!(words, [0, !0 >> 1]);

        let at = 0.5;
        let victim = 0.75;
        let alias = Kind::AddressAlias { at, victim };
        let words = words_after(alias, &[(HALF, 1), (THREE_QUARTERS, 2)]);
        assert_eq!(words, [2, 2]);
        // Only the first of these writes makes the bit rise.
        let coupled = Kind::CoupledBits { at, victim, bit: 9 };
        let words = words_after(coupled, &[(HALF, 512), (HALF, 512), (HALF, 0)]);
        assert_eq!(words, [0, 512]);
    }

    #[test]
    fn new_memory_is_garbage_and_ends_where_it_was_asked_to() {
        let mut memory = DeviceMemory::new(TOTAL, 0, 1).unwrap();
        let first = memory.allocate(100).unwrap();
        let second = memory.allocate(8).unwrap();
        assert!(first > 1 << 32);
        let mut bytes = [0; 8];
        assert!(memory.read(first + 92, &mut bytes));
        assert_ne!(bytes, [0; 8]);
        for out_of_bounds in [first + 96, second - 8, 0] {
            assert!(!memory.read(out_of_bounds, &mut bytes));
        }

        let free = memory.free_bytes();
        assert_eq!(free as u64, TOTAL - RESERVED - 2 * ALLOCATION_UNIT);
        assert_eq!(memory.allocate(free + 1), None);
        assert_eq!(memory.allocate(usize::MAX), None);
    }
}
