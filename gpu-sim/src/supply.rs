//! A node's power supply, and the two ways in which it can be too weak.

use std::fs::File;
use std::io::{self, Write};

use crate::CardState;
use crate::fault::Kind;
use crate::node::Node;

/// Cards whose load comes on within this long of each other make one surge.
const SURGE_MS: u64 = 100;

impl Node {
    /// Each time that too many cards come to be loaded at once, the next of them has its launch fail.
    pub fn strain_supply(&self) -> io::Result<()> {
        let most = self.spec.cards[0].find(|it| {
            if let Kind::WeakPsu { cards } = it {
                Some(cards)
            } else {
                None
            }
        });
        let Some(too_many) = most else { return Ok(()) };
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(self.folder.join("supply"))?;
        file.lock()?;
        let states = self
            .spec
            .cards
            .iter()
            .map(|card| Ok((card, self.update(card, |_| {})?)))
            .collect::<io::Result<Vec<_>>>()?;
        let loaded: Vec<_> = states.iter().filter(|(_, state)| state.loaded()).collect();
        // A byte for each change, so the length's parity says whether it is overloaded now.
        let changes = file.metadata()?.len() as usize;
        if (loaded.len() >= too_many) != (changes % 2 == 1) {
            (&file).write_all(b".")?;
            if let Some((card, _)) = loaded
                .iter()
                .cycle()
                .nth(changes / 2)
                .filter(|_| loaded.len() >= too_many)
            {
                self.update(card, CardState::brown_out)?;
            }
        }
        Ok(())
    }

    /// When every card's load comes on again at once, one of them has its launch fail, each in turn.
    pub fn jolt_supply(&self) -> io::Result<()> {
        if !self.has(Kind::SurgeTripsPsu {}) || self.spec.cards.len() < 2 {
            return Ok(());
        }
        let file = File::options()
            .append(true)
            .create(true)
            .open(self.folder.join("trips"))?;
        file.lock()?;
        let states: Vec<_> = self
            .spec
            .cards
            .iter()
            .map(|card| self.update(card, |_| {}))
            .collect::<io::Result<_>>()?;
        let onsets: Option<Vec<u64>> = states.iter().map(|state| state.onset_ms).collect();
        if onsets.is_some_and(|onsets| {
            onsets
                .iter()
                .all(|onset| onset.abs_diff(onsets[0]) <= SURGE_MS)
        }) {
            // A byte for each trip.
            let victim = file.metadata()?.len() as usize % self.spec.cards.len();
            (&file).write_all(b".")?;
            self.update(&self.spec.cards[victim], CardState::brown_out)?;
            self.spec
                .cards
                .iter()
                .try_for_each(|card| self.update(card, |state| state.onset_ms = None).map(drop))?;
        }
        Ok(())
    }
}
