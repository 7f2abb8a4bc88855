//! A warp's loads and stores, in shared and in global memory.

use crate::arithmetic::write_masked;
use crate::machine::{Device, Effort, Problem};
use crate::program::{Access, Lanes, lanes};

/// What went wrong in one lane of a warp.
pub(crate) struct LaneProblem {
    pub lane: usize,
    pub problem: Problem,
}

impl Problem {
    pub(crate) fn in_lane(self, lane: usize) -> LaneProblem {
        LaneProblem {
            lane,
            problem: self,
        }
    }
}

/// All that a block reaches beyond its registers.
pub(crate) struct Memory<'a, D> {
    pub device: &'a mut D,
    pub shared: &'a mut [u8],
    pub effort: &'a mut Effort,
}

#[inline(always)]
fn check_alignment(address: u64, bytes: usize) -> Result<(), Problem> {
    if address.is_multiple_of(bytes as u64) {
        Ok(())
    } else {
        Err(Problem::Misaligned(address))
    }
}

impl<D: Device> Memory<'_, D> {
    #[inline(always)]
    fn shared_cells(&mut self, address: u64, bytes: usize) -> Result<&mut [u8], Problem> {
        let from_address = self.shared.get_mut(address as usize..);
        let cells = from_address.and_then(|cells| cells.get_mut(..bytes));
        cells.ok_or(Problem::OutOfBounds(address))
    }

    #[inline(always)]
    fn read(&mut self, shared: bool, address: u64, into: &mut [u8]) -> Result<(), Problem> {
        check_alignment(address, into.len())?;
        if shared {
            into.copy_from_slice(self.shared_cells(address, into.len())?);
        } else if !self.device.load(address, into) {
            return Err(Problem::OutOfBounds(address));
        }
        Ok(())
    }

    #[inline(always)]
    fn write(&mut self, shared: bool, address: u64, bytes: &[u8]) -> Result<(), Problem> {
        check_alignment(address, bytes.len())?;
        if shared {
            let cells = self.shared_cells(address, bytes.len())?;
            cells.copy_from_slice(bytes);
        } else if !self.device.store(address, bytes) {
            return Err(Problem::OutOfBounds(address));
        }
        Ok(())
    }

    fn count(&mut self, access: &Access, mask: u32) {
        if !access.shared {
            let bytes_a_lane = access.element_bytes * access.elements;
            self.effort.global_bytes += bytes_a_lane as u64 * u64::from(mask.count_ones());
        }
    }

    /// Loads `BYTES` for each lane, as elements of `ELEMENT` bytes. Both are constants for speed.
    pub fn load<const ELEMENT: usize, const BYTES: usize>(
        &mut self,
        access: &Access,
        slots: &mut [Lanes],
        mask: u32,
    ) -> Result<(), LaneProblem> {
        let mut loaded = [[0; BYTES]; 32];
        for lane in lanes(mask) {
            self.read(
                access.shared,
                access.address(slots, lane),
                &mut loaded[lane],
            )
            .map_err(|problem| problem.in_lane(lane))?;
        }
        for element in 0..BYTES / ELEMENT {
            let values = std::array::from_fn(|lane| {
                let mut word = [0; 8];
                word[..ELEMENT].copy_from_slice(&loaded[lane][element * ELEMENT..][..ELEMENT]);
                u64::from_le_bytes(word)
            });
            write_masked(&mut slots[access.values[element]], &values, mask);
        }
        self.count(access, mask);
        Ok(())
    }

    /// Stores `BYTES` for each lane, as elements of `ELEMENT` bytes.
    pub fn store<const ELEMENT: usize, const BYTES: usize>(
        &mut self,
        access: &Access,
        slots: &[Lanes],
        mask: u32,
    ) -> Result<(), LaneProblem> {
        for lane in lanes(mask) {
            let mut bytes = [0; BYTES];
            for (part, slot) in bytes.chunks_exact_mut(ELEMENT).zip(access.values) {
                part.copy_from_slice(&slots[slot][lane].to_le_bytes()[..ELEMENT]);
            }
            self.write(access.shared, access.address(slots, lane), &bytes)
                .map_err(|problem| problem.in_lane(lane))?;
        }
        self.count(access, mask);
        Ok(())
    }

    /// Does one lane's atomic operation, and returns the value that the memory had before.
    #[inline(always)]
    pub fn update(
        &mut self,
        access: &Access,
        function: fn(u64, u64) -> u64,
        slots: &[Lanes],
        lane: usize,
    ) -> Result<u64, Problem> {
        let address = access.address(slots, lane);
        let mut old = [0; 8];
        self.read(access.shared, address, &mut old[..access.element_bytes])?;
        let old = u64::from_le_bytes(old);
        let new = function(old, slots[access.values[0]][lane]).to_le_bytes();
        self.write(access.shared, address, &new[..access.element_bytes])?;
        Ok(old)
    }
}
