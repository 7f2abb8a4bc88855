//! What the kernel logged of a device during its tests.

use fleet_proto::Clue;
use fleet_proto::ending::Kind;

use crate::{Cause, Component, Confidence, Finding, Meaning, Meanings, Target, Verdict, Weight};

/// The Xids by which a card says that it has lost data, failed to repair itself or left the bus. For the others NVIDIA
/// asks for no immediate action or names none, or a neighbour can cause them.
const XIDS_THAT_FAIL: [u32; 8] = [48, 64, 79, 94, 95, 140, 171, 172];

fn verdict(clue: &Clue, meaning: &Meaning) -> Verdict {
    let fails = match crate::triage::xid_of(clue) {
        Some(xid) => XIDS_THAT_FAIL.contains(&xid),
        // These count errors that were corrected.
        None => meaning.serious_from.is_none(),
    };
    if fails {
        Verdict::Fail
    } else {
        Verdict::Suspect
    }
}

/// Of the gravest line that blames the device.
pub fn apply(target: &Target<'_>, lines: &[&Clue]) -> Option<(Finding, Verdict)> {
    if target.ended(Kind::CardLost).is_some() {
        return None;
    }
    let judge = |&clue: &&Clue| {
        let alike = lines.iter().filter(|other| other.code == clue.code);
        let count = alike.map(|other| other.count).fold(0, u64::saturating_add);
        let meaning = Meanings::built_in().of(&Clue {
            count,
            ..clue.clone()
        })?;
        let is_own = match (meaning.component, &target.gpu) {
            // A card that is lost makes its sound neighbours log errors of their links.
            (Some(Component::Interconnect), Some(_)) => !target.node.has_lost_a_card(),
            (_, Some(_)) => true,
            // A switch or a disk that fails while the host is tested is not the host's memory or processor.
            (component, None) => matches!(component, Some(Component::HostMemory | Component::Cpu)),
        };
        let blames = meaning.role == Weight::Cause && meaning.cause == Cause::Hardware && is_own;
        blames.then(|| (verdict(clue, &meaning), meaning))
    };
    let (verdict, meaning) = lines
        .iter()
        .filter_map(judge)
        .min_by_key(|(verdict, _)| *verdict)?;
    let may_be_the_far_end = meaning.component == Some(Component::Interconnect);
    let confidence = if may_be_the_far_end {
        Confidence::Likely
    } else {
        Confidence::Confirmed
    };
    let next_step = meaning.next_step.replace("NODE", target.node.name());
    Some((
        Finding {
            next_step,
            ..meaning.finding(confidence)
        },
        verdict,
    ))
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
