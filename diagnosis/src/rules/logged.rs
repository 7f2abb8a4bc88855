//! What the kernel logged of a device during its tests.

use fleet_proto::Clue;
use fleet_proto::ending::Kind;

use super::Judgement;
use crate::{Cause, Component, Confidence, Meaning, Meanings, Target, Verdict, Weight};

/// The Xids by which a card says that it has lost data, failed to repair itself or left the bus.
/// For the others NVIDIA asks for no immediate action or names none, or a neighbour can cause them.
const XIDS_THAT_FAIL: [u32; 8] = [48, 64, 79, 94, 95, 140, 171, 172];

/// Judges a device by the gravest of the kernel's lines that blame it.
pub(super) fn judge(target: &Target<'_>, clues: &[&Clue]) -> Option<Judgement> {
    // A lost card has its own finding, and what else it logged follows from that.
    if target.ended(Kind::CardLost).is_some() {
        return None;
    }
    let blaming = clues.iter().filter_map(|clue| {
        let meaning = meaning_of(clue, clues)?;
        blames(&meaning, target).then(|| (verdict(clue, &meaning), meaning))
    });
    let (verdict, meaning) = blaming.min_by_key(|&(verdict, _)| verdict)?;

    let may_be_the_far_end = meaning.component == Some(Component::Interconnect);
    let confidence = if may_be_the_far_end {
        Confidence::Likely
    } else {
        Confidence::Confirmed
    };
    let finding = meaning.finding_on(confidence, [target.node.name()]);
    Some(Judgement::of_device(target, finding, verdict))
}

/// Some remarks become serious by their number, so a clue is counted with all others of its code.
fn meaning_of(clue: &Clue, all: &[&Clue]) -> Option<Meaning> {
    let alike = all.iter().filter(|other| other.code == clue.code);
    let count = alike.map(|other| other.count).fold(0, u64::saturating_add);
    Meanings::built_in().of(&Clue {
        count,
        ..clue.clone()
    })
}

fn blames(meaning: &Meaning, target: &Target<'_>) -> bool {
    if meaning.role != Weight::Cause || meaning.cause != Cause::Hardware {
        return false;
    }
    let component = meaning.component;
    if target.gpu.is_none() {
        // A switch or a disk that fails while the host is tested is no fault of the host's.
        return matches!(component, Some(Component::HostMemory | Component::Cpu));
    }
    // A card that is lost makes its sound neighbours log errors of their links.
    component != Some(Component::Interconnect) || !target.node.has_lost_a_card()
}

fn verdict(clue: &Clue, meaning: &Meaning) -> Verdict {
    let fails = match clue.xid() {
        Some(xid) => XIDS_THAT_FAIL.contains(&xid),
        // The lines that are serious only by their number are about corrected errors.
        None => meaning.serious_from.is_none(),
    };
    if fails {
        Verdict::Fail
    } else {
        Verdict::Suspect
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture::{check, report};

    #[test]
    fn only_an_xid_that_blames_the_card_counts_and_only_lost_data_fails_it() {
        check(
            "a/gpu0 xid:45 xid:43 xid:31; a/gpu1 xid:74",
            "nvlink-failed a/gpu1",
            "pass suspect",
        );
        check("a/gpu0 xid:63 xid:48", "ecc-uncorrected a/gpu0", "fail");
        check(
            "a/gpu0 lost; a/gpu1 xid:74",
            "device-lost a/gpu0",
            "fail pass",
        );
        for xid in [92, 156, 157, 161, 176] {
            assert_eq!(
                report(&format!("a/gpu0 xid:{xid}")).devices[0].verdict,
                crate::Verdict::Suspect,
                "{xid}"
            );
        }
    }
}
