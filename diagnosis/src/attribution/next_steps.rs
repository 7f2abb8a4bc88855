//! What to do about hardware that jobs fail on. `burn_in` is the command that tests it.

pub(crate) const FOR_SHORTAGE: &str =
    "Give the job more memory, or make it use less. No card is at fault.";
pub(crate) const FOR_WRONG_SETUP: &str =
    "Mend the set-up or the build where it fails. This is no evidence about any card.";

pub(crate) fn for_hot_card(burn_in: &str) -> String {
    format!("Check the card's fans, airflow and heat sink, and then run `{burn_in}`.")
}

pub(crate) fn for_card(burn_in: &str) -> String {
    format!(
        "Keep jobs off the card, and run `{burn_in}`. If that passes, move the card to another \
         slot: failures that move with it are the card's."
    )
}

pub(crate) fn for_node(burn_in: &str) -> String {
    format!("Keep jobs off the node, compare its software with a sound one's, and run `{burn_in}`.")
}
