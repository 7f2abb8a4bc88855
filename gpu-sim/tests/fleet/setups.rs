//! Ordinary set-ups are not broken hardware. The fleets are those of `fleets/setups`.

use crate::harness::*;
use crate::scenario::Scenario;

scenarios!(
    cards_with_unusual_limits_and_wiring_pass,
    a_stopped_fabric_manager_is_named,
    a_container_that_lost_its_devices_is_named,
    an_iommu_that_blocks_peer_copies_is_named,
    a_card_that_mig_divides_is_untested,
    a_card_that_a_container_was_not_given_is_listed,
    a_card_that_cuda_visible_devices_hides_is_listed,
    the_void_that_cdi_leaves_does_not_excuse_an_unseen_card,
);

// On the simulator, `cards_with_unusual_limits_and_wiring_pass` has all four at once.
scenarios!(
    recorded only:
    a_power_cap_passes,
    a_temperature_target_passes,
    slots_with_eight_lanes_pass,
    exclusive_mode_passes,
);

const TESTS: &str = "heat,copy,march,matmul,peer";

fn fleet_file(name: &str) -> String {
    let folder = env!("CARGO_MANIFEST_DIR");
    std::fs::read_to_string(format!("{folder}/fleets/setups/{name}.toml")).unwrap()
}

fn burn_in_of(scenario: Scenario, name: &str) -> Outcome {
    scenario.burn_in_with(TESTS, &[&fleet_file(name)])
}

fn cards_with_unusual_limits_and_wiring_pass(scenario: Scenario) {
    let fleet: [&str; _] = [
        &nodes("n[1-3]", &["GeForce GTX 1080 Ti"]),
        &nodes("n4", &["GeForce GTX 1080 Ti"; 2]),
        &fault("n1", "power-cap", "watts = 130"),
        &fault("n2", "temperature-target", "celsius = 83"),
        &fault("n3", "wired-lanes", "width = 8"),
        &fault("n4", "exclusive-mode", ""),
    ];
    scenario
        .burn_in_with(TESTS, &fleet)
        .expect(OK, &["pass"; 5])
        .says("power limit is below its default")
        .says("how their slots are wired");
}

fn a_power_cap_passes(scenario: Scenario) {
    burn_in_of(scenario, "power-cap")
        .expect(OK, &["pass"; 4])
        .says("power limit is below its default");
}

fn a_temperature_target_passes(scenario: Scenario) {
    burn_in_of(scenario, "temperature-target").expect(OK, &["pass"; 4]);
}

fn slots_with_eight_lanes_pass(scenario: Scenario) {
    burn_in_of(scenario, "eight-lanes")
        .expect(OK, &["pass"; 3])
        .says("how their slots are wired");
}

fn exclusive_mode_passes(scenario: Scenario) {
    burn_in_of(scenario, "exclusive-mode").expect(OK, &["pass"; 2]);
}

fn a_stopped_fabric_manager_is_named(scenario: Scenario) {
    burn_in_of(scenario, "fabric-manager-down")
        .expect(ENVIRONMENT, &["untested setup-prevents-test"; 2])
        .says("nvidia-fabricmanager");
}

fn a_container_that_lost_its_devices_is_named(scenario: Scenario) {
    burn_in_of(scenario, "devices-lost")
        .expect(ENVIRONMENT, &["untested driver-unusable"; 2])
        .says("container");
}

fn an_iommu_that_blocks_peer_copies_is_named(scenario: Scenario) {
    burn_in_of(scenario, "iommu")
        .expect(ENVIRONMENT, &["untested peer-copies-blocked"; 2])
        .says("iommu=pt");
}

fn a_card_that_mig_divides_is_untested(scenario: Scenario) {
    burn_in_of(scenario, "mig")
        .expect(ENVIRONMENT, &["untested setup-prevents-test", "pass"])
        .says("MIG");
}

fn a_card_that_a_container_was_not_given_is_listed(scenario: Scenario) {
    burn_in_of(scenario, "some-cards")
        .expect(OK, &["pass"])
        .says("1 card of n1, which");
}

fn a_card_that_cuda_visible_devices_hides_is_listed(scenario: Scenario) {
    let outcome = burn_in_of(scenario, "cuda-visible-devices");
    outcome
        .expect(OK, &["pass"])
        .says("which CUDA_VISIBLE_DEVICES keeps from the agent");
    assert_eq!(outcome.devices()[0]["id"], "n1/gpu1");
}

/// CDI sets NVIDIA_VISIBLE_DEVICES to "void" whichever cards it passes in.
fn the_void_that_cdi_leaves_does_not_excuse_an_unseen_card(scenario: Scenario) {
    let fleet = fleet_file("some-cards").replace("\"0\"", "\"void\"");
    let outcome = scenario.burn_in_with("copy", &[&fleet]);
    let finding = &outcome.findings()[0];
    assert_eq!(finding["code"], "card-unseen", "{finding:#}");
    assert_ne!(outcome.json["cause"], "hardware");
}

#[test]
fn a_card_keeps_its_nodes_number_where_another_is_hidden() {
    let cards = nodes("n1", &["TITAN Xp"; 3]);
    let withheld = fault("n1/gpu0", "withheld", "");
    let mut world = world(&[&cards, &withheld, &stuck_bit("n1/gpu2")]);
    world.set_variable("NVIDIA_VISIBLE_DEVICES", "1,2");
    let burn_in = "burn-in --format json --only n1/gpu2 --tests march --duration 1s";
    let outcome = run_on(&world, "n1", burn_in);
    outcome.expect(HARDWARE, &["fail memory-stuck-bit"]);
    assert_eq!(outcome.devices()[0]["id"], "n1/gpu2");
    assert_eq!(world.card("n1/gpu1").unwrap().contexts_made, 0);
}

#[test]
#[ignore = "slow"]
fn the_dump_of_a_real_h100_passes_with_its_own_limits() {
    let dump = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/h100/nvidia-smi.xml");
    let node = format!("[[node]]\nnames = 'n1'\nrecording = '{dump}'\n");
    let outcome = burn_in_with(&cluster(&[&node]), "march");
    outcome.exits_with(0);
    let card = &outcome.devices()[0];
    assert_eq!(card["verdict"], "pass");
    assert_eq!(card["model"], "NVIDIA H100 80GB HBM3");
    assert_eq!(card["memory_mib"], 81_559);
    assert_eq!(card["power_limit_w"], 700);
}
