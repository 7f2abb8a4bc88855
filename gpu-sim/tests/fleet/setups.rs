//! Ordinary set-ups are not broken hardware.

use crate::harness::*;

fn of(name: &str) -> Outcome {
    let file = std::fs::read_to_string(format!("fleets/setups/{name}.toml")).unwrap();
    burn_in_with(&cluster(&[&file]), "heat,copy,march,matmul,peer")
}

#[test]
fn limits_and_wiring_pass() {
    of("power-cap")
        .expect(0, &["pass"; 4])
        .says("power limit is below its default");
    of("temperature-target").expect(0, &["pass"; 4]);
    of("eight-lanes")
        .expect(0, &["pass"; 3])
        .says("how their slots are wired");
    of("exclusive-mode").expect(0, &["pass"; 2]);
}

#[test]
fn a_broken_set_up_is_the_environment_with_its_remedy() {
    of("fabric-manager-down")
        .expect(13, &["untested setup-prevents-test"; 2])
        .says("nvidia-fabricmanager");
    of("devices-lost")
        .expect(13, &["untested driver-unusable"; 2])
        .says("container");
    of("iommu")
        .expect(13, &["untested peer-copies-blocked"; 2])
        .says("iommu=pt");
    of("mig")
        .expect(13, &["untested setup-prevents-test", "pass"])
        .says("MIG");
}

#[test]
fn cards_that_the_agent_was_not_given_are_listed_and_not_blamed() {
    of("some-cards")
        .expect(0, &["pass"])
        .says("1 card of n1, which");
    let outcome = of("cuda-visible-devices");
    outcome
        .expect(0, &["pass"])
        .says("which CUDA_VISIBLE_DEVICES keeps from the agent");
    assert_eq!(outcome.json["devices"][0]["id"], "n1/gpu1");
}

#[test]
fn the_void_that_cdi_leaves_does_not_excuse_an_unseen_card() {
    let file = std::fs::read_to_string("fleets/setups/some-cards.toml")
        .unwrap()
        .replace("\"0\"", "\"void\"");
    let outcome = burn_in_with(&cluster(&[&file]), "copy");
    assert_eq!(
        outcome.json["findings"][0]["code"], "card-unseen",
        "{}",
        outcome.stdout
    );
    assert_ne!(outcome.json["cause"], "hardware");
}
