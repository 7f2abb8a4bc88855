//! How cards are connected: their PCIe lanes and NVLinks beside their peers' and their ratings,
//! and the state of their NVSwitch fabric.

use std::collections::BTreeMap;

use fleet_proto::{Fabric, Gpu, text};

use super::shortfall::Shortfall;
use super::stats::majority;
use super::wording::{counted, whereabouts};
use super::{Case, Judgement, Outcome};
use crate::{Code, Component, Confidence, Finding, NodeEvidence, Target, Verdict};

/// Judges the PCIe lanes of `cards`, which are of one model.
pub(super) fn judge_lanes(
    case: &Case<'_>,
    cards: &[&Target<'_>],
    notes: &mut Vec<String>,
) -> Vec<Judgement> {
    let mut by_width = BTreeMap::<_, Vec<_>>::new();
    for &card in cards {
        // A superchip's data go over C2C, and its PCIe link may be narrow by design.
        let uses_pcie = card.gpu.as_ref().is_some_and(|gpu| !gpu.coherent_memory);
        if uses_pcie && let Some(width) = card.health().pcie_width {
            by_width.entry(width).or_default().push(card);
        }
    }
    let shortfall = Shortfall {
        what: "have fewer PCIe lanes",
        component: Some(Component::Pcie),
        settings: "the risers, and how the BIOS divides the slots' lanes",
        does_better: &|other, card| other.health().pcie_width > card.health().pcie_width,
        line: &lanes_line,
        of_card: &narrow_link,
    };

    let all: usize = by_width.values().map(Vec::len).sum();
    let mut wider = all;
    let mut wired_so = 0;
    let mut judgements = Vec::new();
    for (width, cards) in by_width {
        wider -= cards.len();
        let mut narrow = Vec::new();
        for card in cards {
            if is_narrow(card, width, wider, all) {
                narrow.push(card);
            } else if Some(width) < card.health().pcie_max_width {
                wired_so += 1_usize;
            }
        }
        if wider == 0 && narrow.len() > 1 {
            judgements.extend(shortfall.below_rating(case, &narrow, "pcie_width"));
        } else {
            judgements.extend(shortfall.below_peers(case, narrow));
        }
    }
    if wired_so > 0 {
        notes.push(format!(
            "{} ran on fewer PCIe lanes than they can use, which may be how their slots are wired.",
            text::count(wired_so, "card")
        ));
    }
    judgements
}

/// The lanes of the port above a card. A virtual machine does not show that port.
fn port_lanes(card: &Target<'_>) -> Option<u32> {
    card.pci_card()?.port_width
}

/// The lanes that both the card and the port above it have.
fn possible_lanes(card: &Target<'_>) -> Option<u32> {
    let limits = [card.health().pcie_max_width, port_lanes(card)];
    limits.into_iter().flatten().min()
}

/// Whether `width` lanes are too few for a card, when `wider` of `all` its model's cards have more.
fn is_narrow(card: &Target<'_>, width: u32, wider: usize, all: usize) -> bool {
    let possible = possible_lanes(card);
    if possible.is_some_and(|lanes| width >= lanes) {
        return false;
    }
    let has_a_quarter_at_most = possible.is_some_and(|lanes| width <= lanes / 4);
    if port_lanes(card).is_some() {
        wider >= 2 || has_a_quarter_at_most
    } else {
        // The hosts of virtual machines are often built with half the lanes, so it takes more.
        2 * wider > all || (wider >= 1 && has_a_quarter_at_most)
    }
}

fn lanes_line(card: &Target<'_>) -> String {
    let width = card.health().pcie_width.unwrap_or(0);
    match possible_lanes(card) {
        Some(possible) => format!("{width} of {possible} lanes under load"),
        None => format!("{width} lanes under load"),
    }
}

fn narrow_link(card: &Target<'_>) -> Finding {
    let summary = format!("Its PCIe link has {}.", lanes_line(card));
    let next_step = format!(
        "Reseat {} and its riser, unless that slot is wired with fewer lanes.",
        whereabouts(card)
    );
    Code::PcieNarrow.finding(Confidence::Likely, summary, next_step)
}

/// Judges the NVLinks of `cards`, which are of one model.
pub(super) fn judge_nvlinks(
    case: &Case<'_>,
    cards: &[&Target<'_>],
    notes: &mut Vec<String>,
) -> Vec<Judgement> {
    // Nodes with another number of cards may be wired in another way.
    let mut by_node_size = BTreeMap::<_, Vec<_>>::new();
    for &card in cards {
        // A card that is lost takes its neighbours' links down with it.
        if card.health().nvlinks_active.is_some() && !card.node.has_lost_a_card() {
            let node_size = card.node.inventory.gpus.len();
            by_node_size.entry(node_size).or_default().push(card);
        }
    }
    let mut judgements = Vec::new();
    for (node_size, cards) in by_node_size {
        judgements.extend(compare_nvlinks(case, &cards, node_size, notes));
    }
    judgements
}

fn links_up(card: &Target<'_>) -> u32 {
    card.health().nvlinks_active.unwrap_or(0)
}

/// Whether such a card always has its NVLinks. Bridges are optional, and a lone card in a virtual
/// machine may have its links turned off.
fn has_built_in_links(gpu: &Gpu, node_size: usize) -> bool {
    gpu.is_module() && node_size > 1
}

/// `cards` are of one model, in nodes with `node_size` cards.
fn compare_nvlinks(
    case: &Case<'_>,
    cards: &[&Target<'_>],
    node_size: usize,
    notes: &mut Vec<String>,
) -> Vec<Judgement> {
    let Some(gpu) = cards.first().and_then(|card| card.gpu.as_ref()) else {
        return Vec::new();
    };
    let usual = usual_nvlinks(case, cards, gpu, node_size);
    let rated = gpu.rated_nvlinks();
    let shortfall = Shortfall {
        what: "have fewer NVLinks up",
        component: Some(Component::Interconnect),
        settings: "Fabric Manager, and that neither the driver nor a hypervisor has turned NVLink \
                   off",
        does_better: &|other, card| other.health().nvlinks_active > card.health().nvlinks_active,
        line: &|card| {
            format!(
                "{} of {} NVLinks up",
                links_up(card),
                rated.unwrap_or(usual)
            )
        },
        of_card: &|card| nvlink_down(card, usual),
    };

    let mut by_links_up = BTreeMap::<_, Vec<_>>::new();
    for &card in cards {
        by_links_up.entry(links_up(card)).or_default().push(card);
    }
    let mut judgements = Vec::new();
    for (up, cards) in by_links_up {
        let may_lack_a_bridge = up == 0 && !gpu.is_module();
        let has_half_at_most = up <= rated.unwrap_or(0) / 2;
        if up < usual && !may_lack_a_bridge {
            judgements.extend(shortfall.below_peers(case, cards));
        } else if has_built_in_links(gpu, node_size) && has_half_at_most {
            judgements.extend(shortfall.below_rating(case, &cards, "nvlinks"));
        } else if let Some(rated) = rated
            && up < rated
        {
            notes.push(format!(
                "On {}, {up} of {rated} NVLinks are up, which may be how the node is built.",
                counted(&cards)
            ));
        }
    }
    judgements
}

/// How many NVLinks each of `cards` should have up.
fn usual_nvlinks(case: &Case<'_>, cards: &[&Target<'_>], gpu: &Gpu, node_size: usize) -> u32 {
    let counts = || cards.iter().map(|card| links_up(card));
    if !has_built_in_links(gpu, node_size) {
        return majority(counts()).unwrap_or(0);
    }
    // A card that failed a test still shows how many links such a node has.
    let most = case
        .targets
        .iter()
        .filter(|other| other.model() == gpu.model && other.node.inventory.gpus.len() == node_size)
        .filter_map(|other| other.health().nvlinks_active)
        .max();
    if let Some(most) = most
        && most >= gpu.rated_nvlinks().unwrap_or(0)
    {
        return most;
    }
    // No card has all its links. A virtual machine may get part of a mesh, with uneven counts.
    let fewest = counts().filter(|&up| up > 0).min();
    majority(counts()).or(fewest).unwrap_or(0)
}

fn nvlink_down(card: &Target<'_>, usual: u32) -> Finding {
    let up = links_up(card);
    let summary = format!("It has {up} NVLinks up, where other cards of its model have {usual}.");
    let next_step = format!(
        "Reset the cards of {}. If a link stays down, have it serviced.",
        card.node.name()
    );
    Code::NvlinkDown.finding(Confidence::Likely, summary, next_step)
}

/// The rule on what each node's cards report of their NVSwitch fabric.
pub(super) fn apply_to_fabrics(case: &Case<'_>, outcome: &mut Outcome) {
    for (node, targets) in case.nodes() {
        outcome.judgements.extend(judge_fabric(node, targets));
    }
}

fn judge_fabric(node: &NodeEvidence, targets: &[Target<'_>]) -> Option<Judgement> {
    let mut devices = Vec::new();
    let mut lines = Vec::new();
    // A card on which CUDA did not even start has a finding of its own.
    for card in targets.iter().filter(|card| card.is_sound()) {
        let problem = match card.health().fabric() {
            Fabric::NotJoined if node.inventory.gpus.len() > 1 => "has not joined its fabric",
            Fabric::Misconfigured => "says that its fabric is misconfigured",
            Fabric::Degraded => "says that its fabric has lost bandwidth or a route",
            Fabric::NotJoined | Fabric::None | Fabric::Healthy => continue,
        };
        devices.push(card.id.clone());
        lines.push(format!("{} {problem}", card.id));
    }
    if devices.is_empty() {
        return None;
    }
    let summary = format!(
        "The NVSwitch fabric is not healthy for {}.",
        text::count(devices.len(), "card")
    );
    let next_step = format!(
        "Replace no card. Read the log of Fabric Manager for {}, and check its switches.",
        node.name()
    );
    let finding = Code::FabricUnhealthy
        .finding(Confidence::Confirmed, summary, next_step)
        .citing(lines);
    let verdict = Verdict::Untested;
    Some(Judgement::of_node(node, finding, verdict, devices))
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
        let half = "a/gpu0 lanes:16 port:16; a/gpu1 lanes:16 port:16; b/gpu0 lanes:8 port:16; \
                    b/gpu1 lanes:8 port:16";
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
