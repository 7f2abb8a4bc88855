//! Gives a card the number that it has on its node, where NVML shows only some of the cards.
//!
//! In a device cgroup or a container, NVML counts the cards that are left from 0. A report would
//! then blame gpu1 for a fault of the card that the operator knows as gpu2.

use fleet_proto::{Gpu, PciCard};

/// The cards that `nvidia-smi` lists on the host, in its order.
pub(crate) fn held_by_the_driver(pci_cards: &[PciCard]) -> Vec<&PciCard> {
    let held = pci_cards.iter().filter(|card| card.driver == "nvidia");
    held.collect()
}

/// Numbers the cards by their place on the PCI bus. If the bus does not show one, none is changed.
///
/// A card that is lost gives no address, and may have left the bus. It gets a number past the last
/// card's, since any other could blame a sound card.
pub(crate) fn renumber(gpus: &mut [Gpu], pci_cards: &[PciCard]) {
    let on_the_bus = held_by_the_driver(pci_cards);
    if gpus.len() >= on_the_bus.len() {
        return;
    }
    let mut places = Vec::new();
    for gpu in gpus.iter() {
        let mut cards = on_the_bus.iter();
        let place = cards.position(|card| card.address == gpu.pci_address);
        if place.is_none() && !gpu.pci_address.is_empty() {
            return;
        }
        places.push(place);
    }
    let mut next_unused = pci_cards.len();
    for (gpu, place) in gpus.iter_mut().zip(places) {
        gpu.index = place.unwrap_or(next_unused) as u32;
        if place.is_none() {
            next_unused += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bus has a, b, c and d, of which b is passed through to a virtual machine.
    fn numbers(addresses: &[&str]) -> Vec<u32> {
        let drivers = [
            ("a", "nvidia"),
            ("b", "vfio-pci"),
            ("c", "nvidia"),
            ("d", "nvidia"),
        ];
        let bus = drivers.map(|(address, driver)| PciCard {
            address: address.into(),
            driver: driver.into(),
            ..PciCard::default()
        });
        let gpu = |(index, address): (u32, &&str)| Gpu {
            index,
            pci_address: address.to_string(),
            ..Gpu::default()
        };
        let mut gpus: Vec<_> = (0..).zip(addresses).map(gpu).collect();
        renumber(&mut gpus, &bus);
        gpus.iter().map(|gpu| gpu.index).collect()
    }

    #[test]
    fn cards_are_numbered_as_the_hosts_nvidia_smi_does() {
        assert_eq!(numbers(&["a", "c", "d"]), [0, 1, 2]);
        assert_eq!(numbers(&["c", "d"]), [1, 2]);
        assert_eq!(numbers(&["d", "elsewhere"]), [0, 1]);
    }

    #[test]
    fn a_lost_card_has_a_number_that_no_card_has() {
        assert_eq!(numbers(&["c", ""]), [1, 4]);
        assert_eq!(numbers(&["", "c"]), [4, 1]);
        assert_eq!(numbers(&["a", "", "d"]), [0, 1, 2]);
        assert_eq!(numbers(&["", "d"]), [4, 2]);
        assert_eq!(numbers(&["", ""]), [4, 5]);
    }
}
