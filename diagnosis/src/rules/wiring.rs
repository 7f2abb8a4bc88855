//! A card's PCIe lanes and NVLinks, beside its like and its ratings.

use std::collections::BTreeMap;

use fleet_proto::{Fabric, Gpu, text};

use super::shortfall::Shortfall;
use super::{Case, Judgement, counted, majority, whereabouts};
use crate::{Component, Confidence, NodeEvidence, Target, Verdict, codes};

/// The lanes that both the card and the port above it have.
fn possible_lanes(card: &Target<'_>) -> Option<u32> {
    let of_port = card.pci_card().and_then(|it| it.port_width);
    card.health()
        .pcie_max_width
        .into_iter()
        .chain(of_port)
        .min()
}

/// `cards` are of one model.
pub fn lanes(case: &Case<'_>, cards: &[&Target<'_>], notes: &mut Vec<String>) -> Vec<Judgement> {
    // A superchip's data go over C2C, and its PCIe link may be narrow by design.
    let on_pcie = cards
        .iter()
        .filter(|card| card.gpu.as_ref().is_some_and(|gpu| !gpu.coherent_memory));
    let mut by_width = BTreeMap::<_, Vec<_>>::new();
    for (card, width) in on_pcie.filter_map(|&card| Some((card, card.health().pcie_width?))) {
        by_width.entry(width).or_default().push(card);
    }
    let all: usize = by_width.values().map(Vec::len).sum();
    let line = |card: &Target<'_>| {
        let possible = possible_lanes(card)
            .map(|lanes| format!(" of {lanes}"))
            .unwrap_or_default();
        format!(
            "{}{possible} lanes under load",
            card.health().pcie_width.unwrap_or(0)
        )
    };
    let of_card = |card: &Target<'_>| {
        let next_step = format!(
            "Reseat {} and its riser, unless that slot is wired so.",
            whereabouts(card)
        );
        codes::PCIE_NARROW.finding(
            Confidence::Likely,
            format!("Its PCIe link has {}.", line(card)),
            next_step,
        )
    };
    let shortfall = Shortfall {
        what: "have fewer PCIe lanes",
        component: Some(Component::Pcie),
        settings: "the risers, and how the BIOS divides the slots' lanes",
        does_better: &|other, card| other.health().pcie_width > card.health().pcie_width,
        line: &line,
        of_card: &of_card,
    };

    let mut judgements = Vec::new();
    let mut wired_so = 0;
    for (&width, alike) in &by_width {
        let wider: usize = by_width
            .range(width..)
            .skip(1)
            .map(|(_, cards)| cards.len())
            .sum();
        let is_narrow = |card: &&Target<'_>| {
            let possible = possible_lanes(card);
            let is_far_below = possible.is_some_and(|lanes| width <= lanes / 4);
            // In a virtual machine the port cannot be seen, and half the lanes is often how the host is built.
            let stands_out = match card.pci_card().and_then(|it| it.port_width) {
                Some(_) => wider >= 2 || is_far_below,
                None => 2 * wider > all || (wider >= 1 && is_far_below),
            };
            stands_out && possible.is_none_or(|lanes| width < lanes)
        };
        let (narrow, others): (Vec<_>, Vec<_>) = alike.iter().copied().partition(is_narrow);
        wired_so += others
            .iter()
            .filter(|card| Some(width) < card.health().pcie_max_width)
            .count();
        if wider == 0 && narrow.len() > 1 {
            judgements.extend(shortfall.below_rating(case, &narrow, "pcie_width"));
        } else {
            judgements.extend(shortfall.beside_better(case, narrow));
        }
    }
    notes.extend((wired_so > 0).then(|| {
        format!(
            "{} ran on fewer PCIe lanes than they can use, which may be how their slots are wired.",
            text::count(wired_so, "card")
        )
    }));
    judgements
}

/// `cards` are of one model. Boxes with another number of cards may be wired in another way.
pub fn nvlinks(case: &Case<'_>, cards: &[&Target<'_>], notes: &mut Vec<String>) -> Vec<Judgement> {
    let mut by_box = BTreeMap::<_, Vec<_>>::new();
    // A card that is lost takes its neighbours' links down with it.
    for &card in cards.iter().filter(|card| !card.node.has_lost_a_card()) {
        by_box
            .entry(card.node.inventory.gpus.len())
            .or_default()
            .extend(card.health().nvlinks_active.map(|up| (card, up)));
    }
    by_box
        .iter()
        .flat_map(|(&in_a_box, alike)| nvlinks_of_like_boxes(case, alike, in_a_box, notes))
        .collect()
}

fn nvlinks_of_like_boxes(
    case: &Case<'_>,
    cards: &[(&Target<'_>, u32)],
    in_a_box: usize,
    notes: &mut Vec<String>,
) -> Vec<Judgement> {
    let Some(gpu) = cards.first().and_then(|(card, _)| card.gpu.as_ref()) else {
        return Vec::new();
    };
    // Bridges are fitted at will, and a lone card in a virtual machine may have its links turned off.
    let is_wired_in = gpu.is_module() && in_a_box > 1;
    // A card that failed a test still shows how many links such a box has.
    let is_like = |other: &&Target<'_>| {
        other.model() == gpu.model && other.node.inventory.gpus.len() == in_a_box
    };
    let most = || {
        case.targets
            .iter()
            .filter(is_like)
            .filter_map(|other| other.health().nvlinks_active)
            .max()
    };
    let counts = || cards.iter().map(|&(_, up)| up);
    // Part of a mesh, as a virtual machine may get, has no card with all its links, and its counts may be uneven.
    let when_whole =
        most().filter(|&most| is_wired_in && gpu.rated_nvlinks().is_none_or(|rated| most >= rated));
    let fewest = counts().filter(|&up| is_wired_in && up > 0).min();
    let usual = when_whole.or(majority(counts())).or(fewest).unwrap_or(0);
    let line = |card: &Target<'_>| {
        let of = gpu.rated_nvlinks().unwrap_or(usual);
        format!(
            "{} of {of} NVLinks up",
            card.health().nvlinks_active.unwrap_or(0)
        )
    };
    let of_card = |card: &Target<'_>| {
        let up = card.health().nvlinks_active.unwrap_or(0);
        let summary =
            format!("It has {up} NVLinks up, where other cards of its model have {usual}.");
        let next_step = format!(
            "Reset the cards of {}. If a link stays down, have it serviced.",
            card.node.name()
        );
        codes::NVLINK_DOWN.finding(Confidence::Likely, summary, next_step)
    };
    let shortfall = Shortfall {
        what: "have fewer NVLinks up",
        component: Some(Component::Interconnect),
        settings: "Fabric Manager, and that neither the driver nor a hypervisor has turned NVLink off",
        does_better: &|other, card| other.health().nvlinks_active > card.health().nvlinks_active,
        line: &line,
        of_card: &of_card,
    };

    let mut by_count = BTreeMap::<_, Vec<_>>::new();
    cards
        .iter()
        .for_each(|&(card, up)| by_count.entry(up).or_default().push(card));
    let mut judgements = Vec::new();
    for (up, alike) in by_count {
        if up < usual && (up > 0 || gpu.is_module()) {
            judgements.extend(shortfall.beside_better(case, alike));
        } else if is_wired_in && is_far_below_rating(gpu, up) {
            judgements.extend(shortfall.below_rating(case, &alike, "nvlinks"));
        } else if let Some(rated) = gpu.rated_nvlinks().filter(|&rated| up < rated) {
            notes.push(format!(
                "On {}, {up} of {rated} NVLinks are up, which may be how the box is built.",
                counted(&alike)
            ));
        }
    }
    judgements
}

fn is_far_below_rating(gpu: &Gpu, up: u32) -> bool {
    up <= gpu.rated_nvlinks().unwrap_or(0) / 2
}

/// What the cards of one node say of their NVSwitch fabric. Where CUDA does not even start, that has its own finding.
pub fn fabric(node: &NodeEvidence, targets: &[Target<'_>]) -> Option<Judgement> {
    let problem = |card: &Target<'_>| match card.health().fabric() {
        Fabric::NotJoined if node.inventory.gpus.len() > 1 => Some("has not joined its fabric"),
        Fabric::Misconfigured => Some("says that its fabric is misconfigured"),
        Fabric::Degraded => Some("says that its fabric has lost bandwidth or a route"),
        _ => None,
    };
    let cards: Vec<_> = targets
        .iter()
        .filter(|card| card.is_sound())
        .filter_map(|card| Some((card, problem(card)?)))
        .collect();
    let summary = format!(
        "The NVSwitch fabric is not healthy for {}.",
        text::count(cards.len(), "card")
    );
    let next_step = format!(
        "Replace no card. Read the log of Fabric Manager for {}, and check its switches.",
        node.name()
    );
    let finding = codes::FABRIC_UNHEALTHY
        .finding(Confidence::Confirmed, summary, next_step)
        .citing(
            cards
                .iter()
                .map(|(card, problem)| format!("{} {problem}", card.id)),
        );
    let devices = cards.iter().map(|(card, _)| card.id.clone()).collect();
    (!cards.is_empty()).then(|| Judgement::of_node(node, finding, Verdict::Untested, devices))
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn a_link_is_narrow_beside_its_like_or_far_below_its_slot() {
        check(
            "a/gpu0 lanes:16 port:16; a/gpu1 lanes:1 port:16",
            "pcie-narrow a/gpu1",
            "pass suspect",
        );
        check("a/gpu0 lanes:1 port:16", "pcie-narrow a/gpu0", "suspect");
        check(
            "a/gpu0 lanes:16 port:16; a/gpu1 lanes:4 port:4; b/gpu0 lanes:16 port:16",
            "",
            "pass pass pass",
        );
        check(
            "a/gpu0 lanes:8; b/gpu0 lanes:8; c/gpu0 lanes:16; d/gpu0 lanes:16",
            "",
            "pass pass pass pass",
        );
        check(
            "a/gpu0 lanes:4 port:16; b/gpu0 lanes:4 port:16",
            "below-rating a b",
            "untested untested",
        );
        let half = "a/gpu0 lanes:16 port:16; a/gpu1 lanes:16 port:16; b/gpu0 lanes:8 port:16; b/gpu1 lanes:8 port:16";
        check(half, "held-back-together b", "pass pass untested untested");
    }

    #[test]
    fn no_nvlink_at_all_is_excused_only_without_a_bridge_or_a_neighbour() {
        check(
            "a/gpu0 h100 nvlinks:0; a/gpu1 h100 nvlinks:18",
            "nvlink-down a/gpu0",
            "suspect pass",
        );
        check(
            "a/gpu0 h100 nvlinks:0; a/gpu1 h100 nvlinks:0",
            "below-rating a",
            "untested untested",
        );
        check("a/gpu0 h100 nvlinks:0", "", "pass");
        check(
            "a/gpu0 nvlinks:0; a/gpu1 nvlinks:12; a/gpu2 nvlinks:12",
            "",
            "pass pass pass",
        );
        check(
            "a/gpu0 h100 nvlinks:12; a/gpu1 h100 nvlinks:18; a/gpu2 h100 lost",
            "device-lost a/gpu2",
            "pass pass fail",
        );
    }

    #[test]
    fn part_of_a_mesh_may_have_uneven_links() {
        let log = |counts: [u32; 4]| {
            (0..)
                .zip(counts)
                .map(|(index, up)| format!("a/gpu{index} h100 nvlinks:{up}"))
                .collect::<Vec<_>>()
                .join(";")
        };
        check(&log([12, 12, 15, 15]), "", "pass pass pass pass");
        check(
            &log([0, 12, 15, 15]),
            "nvlink-down a/gpu0",
            "suspect pass pass pass",
        );
    }
}
