//! A node's power supply, and the two ways in which it can be too weak.

use std::fs::File;
use std::io::{self, Write};

use crate::CardState;
use crate::fault::Kind;
use crate::node::Node;

/// Cards whose load comes on within this long of each other make one surge.
const SURGE_MS: u64 = 100;

/// A count that all the node's processes share, kept as the length of a file. The file is locked
/// for as long as this lives.
struct SharedCount(File);

impl SharedCount {
    fn lock(node: &Node, name: &str) -> io::Result<Self> {
        let path = node.folder.join(name);
        let file = File::options().append(true).create(true).open(path)?;
        file.lock()?;
        Ok(Self(file))
    }

    fn get(&self) -> io::Result<usize> {
        Ok(self.0.metadata()?.len() as usize)
    }

    fn increment(&mut self) -> io::Result<()> {
        self.0.write_all(b".")
    }
}

impl Node {
    /// Acts out `weak-psu`. Each time that too many cards come to be loaded at once, the next of
    /// them in turn has its launch fail.
    pub fn strain_supply(&self) -> io::Result<()> {
        let too_many = self.spec.cards[0].find(|fault| match fault {
            Kind::WeakPsu { cards } => Some(cards),
            _ => None,
        });
        let Some(too_many) = too_many else {
            return Ok(());
        };
        // It counts the changes into and out of overload, so it is odd during one.
        let mut changes = SharedCount::lock(self, "supply")?;
        let mut loaded = Vec::new();
        for card in &self.spec.cards {
            if self.state_of(card)?.loaded() {
                loaded.push(card);
            }
        }
        let changes_before = changes.get()?;
        let was_overloaded = changes_before % 2 == 1;
        let is_overloaded = loaded.len() >= too_many;
        if is_overloaded == was_overloaded {
            return Ok(());
        }

        changes.increment()?;
        let overloads_before = changes_before / 2;
        if is_overloaded && let Some(victim) = loaded.iter().cycle().nth(overloads_before) {
            self.update(victim, CardState::brown_out)?;
        }
        Ok(())
    }

    /// Acts out `surge-trips-psu`. When every card's load comes on again at once, the next of them
    /// in turn has its launch fail.
    pub fn jolt_supply(&self) -> io::Result<()> {
        let cards = &self.spec.cards;
        if !self.has(Kind::SurgeTripsPsu {}) || cards.len() < 2 {
            return Ok(());
        }
        let mut trips = SharedCount::lock(self, "trips")?;
        let mut onsets_ms = Vec::new();
        for card in cards {
            onsets_ms.extend(self.state_of(card)?.onset_ms);
        }
        let is_with_first = |onset_ms: &u64| onset_ms.abs_diff(onsets_ms[0]) <= SURGE_MS;
        let is_surge = onsets_ms.len() == cards.len() && onsets_ms.iter().all(is_with_first);
        if !is_surge {
            return Ok(());
        }

        let victim = &cards[trips.get()? % cards.len()];
        trips.increment()?;
        self.update(victim, CardState::brown_out)?;
        for card in cards {
            self.update(card, |state| state.onset_ms = None)?;
        }
        Ok(())
    }
}
