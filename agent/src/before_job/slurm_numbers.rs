//! Turns the numbers in `SLURM_JOB_GPUS` into the indexes of `nvidia-smi`.
//!
//! Slurm numbers a node's GPUs as gres.conf lists them. That is by PCI address where NVML detects
//! them, and by device file where the files are written out. On some nodes the two orders differ.

use std::str::FromStr;

use fleet_proto::text::shorten;

use super::NoCards;

/// How Slurm numbers a node's GPUs.
#[derive(Clone, Debug, PartialEq)]
pub enum SlurmOrder {
    /// By PCI address, as `nvidia-smi` does.
    Pci,
    /// By the N of `/dev/nvidiaN`.
    Minor,
    /// It has only the cards with these N, in this order.
    Listed(Vec<u32>),
}

impl FromStr for SlurmOrder {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "pci" => Ok(Self::Pci),
            "minor" => Ok(Self::Minor),
            list => match list.split(',').map(str::parse).collect() {
                Ok(minors) => Ok(Self::Listed(minors)),
                Err(_) => Err("give pci, minor, or the N of each /dev/nvidiaN, such as 1,2,3,4"),
            },
        }
    }
}

/// The indexes of the cards in Slurm's `list`, in rising order.
///
/// `minors` has the N of each card's device file, by the card's index. It is empty if the driver
/// does not give them. With no `order`, both orders have to mean the same cards.
pub(super) fn indexes(
    list: &str,
    minors: &[u32],
    order: Option<&SlurmOrder>,
) -> Result<Vec<u32>, NoCards> {
    let parse = |number: &str| {
        let not_a_number = |_| NoCards::NotListed(shorten(number, 64));
        number.parse::<u32>().map_err(not_a_number)
    };
    let mut by_pci = list.split(',').map(parse).collect::<Result<Vec<_>, _>>()?;
    by_pci.sort_unstable();
    by_pci.dedup();

    let wanted_minors: Vec<u32> = match order {
        Some(SlurmOrder::Listed(listed)) => {
            let minor_of = |&number: &u32| listed.get(number as usize).copied();
            by_pci.iter().filter_map(minor_of).collect()
        }
        _ => by_pci.clone(),
    };
    let cards = (0..).zip(minors);
    let by_minor: Vec<u32> = cards
        .filter(|(_, minor)| wanted_minors.contains(minor))
        .map(|(index, _)| index)
        .collect();
    let are_all_listed = by_pci.iter().all(|&index| (index as usize) < minors.len());
    match order {
        Some(SlurmOrder::Pci) => Ok(by_pci),
        Some(_) if by_minor.len() == by_pci.len() => Ok(by_minor),
        Some(_) => Err(NoCards::NotListed(shorten(list, 64))),
        // The caller reports a number that no card has.
        None if by_minor == by_pci || !are_all_listed => Ok(by_pci),
        None => Err(NoCards::OrderUnknown),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SWAPPED: [u32; 4] = [2, 3, 0, 1];

    #[test]
    fn the_order_matters_only_if_it_changes_which_cards_are_meant() {
        assert_eq!(indexes("3,1", &[0, 1, 2, 3], None), Ok(vec![1, 3]));
        assert_eq!(indexes("1", &[], None), Ok(vec![1]));
        assert_eq!(indexes("0,1,2,3", &SWAPPED, None), Ok(vec![0, 1, 2, 3]));
        assert_eq!(indexes("1", &SWAPPED, None), Err(NoCards::OrderUnknown));
        assert_eq!(indexes("1", &SWAPPED, Some(&SlurmOrder::Pci)), Ok(vec![1]));
        assert_eq!(
            indexes("1", &SWAPPED, Some(&SlurmOrder::Minor)),
            Ok(vec![3])
        );
    }

    #[test]
    fn a_list_of_minors_passes_over_a_card_that_slurm_does_not_have() {
        let order: SlurmOrder = "1,2,3".parse().unwrap();
        assert_eq!(indexes("0", &[0, 1, 2, 3], Some(&order)), Ok(vec![1]));
        assert_eq!(indexes("0,2", &SWAPPED, Some(&order)), Ok(vec![1, 3]));
        assert!(indexes("3", &SWAPPED, Some(&order)).is_err());
        assert!("1,x".parse::<SlurmOrder>().is_err());
    }

    #[test]
    fn a_list_that_cannot_be_followed_names_no_card() {
        for list in ["x", "0,,1", "-1", "99999999999"] {
            assert!(indexes(list, &SWAPPED, None).is_err(), "{list}");
        }
        assert!(indexes("1", &[], Some(&SlurmOrder::Minor)).is_err());
    }
}
