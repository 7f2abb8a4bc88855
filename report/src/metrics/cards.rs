//! The metrics of what a burn-in last measured on each card.

use fleet_diagnosis::{Device, DeviceKind, Measurements, Speed, Speeds};

use super::{Labels, gauge, id_labels};
use crate::speeds::exactly;
use crate::wording::or_blank;

/// Speeds come in GB/s and GFLOP/s, and the metrics are in base units.
const GIGA: f64 = 1e9;

/// A speed, with the test that measures it.
type SpeedOfTest = (&'static str, fn(&Speeds) -> Option<Speed>);

const OF_BYTES: [SpeedOfTest; 3] = [
    ("march", |speeds| speeds.memory_gb_per_s),
    ("copy", |speeds| speeds.pcie_gb_per_s),
    ("peer", |speeds| speeds.peer_gb_per_s),
];
const OF_ARITHMETIC: [SpeedOfTest; 2] = [
    ("matmul", |speeds| speeds.fp32_gflop_per_s),
    ("tensor-fp16", |speeds| speeds.tensor_gflop_per_s),
];

/// A metric with one series for each card that has the figure.
struct Figure {
    name: &'static str,
    help: &'static str,
    read: fn(&Measurements) -> Option<u64>,
}

const FIGURES: [Figure; 7] = [
    Figure {
        name: "gpu_peak_temperature_celsius",
        help: "The card's highest temperature in its last burn-in",
        read: |card| Some(card.peak_temperature_c?.round() as u64),
    },
    Figure {
        name: "gpu_heating_power_watts",
        help: "The mean power that the card drew while its last burn-in heated it",
        read: |card| card.heating_power_w.map(u64::from),
    },
    Figure {
        name: "gpu_ecc_corrected_errors",
        help: "The memory errors that ECC corrected during the card's last burn-in",
        read: |card| card.ecc_corrected,
    },
    Figure {
        name: "gpu_ecc_uncorrected_errors",
        help: "The uncorrectable memory errors during the card's last burn-in",
        read: |card| card.ecc_uncorrected,
    },
    Figure {
        name: "gpu_remapped_rows",
        help: "The rows of memory that the card had replaced by its last burn-in",
        read: |card| card.remapped_rows,
    },
    Figure {
        name: "gpu_pcie_replays",
        help: "The packets that the card's PCIe link replayed during its last burn-in",
        read: |card| card.pcie_replays,
    },
    Figure {
        name: "gpu_wrong_values",
        help: "The wrong values that the card gave in its last burn-in",
        read: |card| card.wrong_values,
    },
];

/// A card has a dozen of these series, so they go without the labels that only locate it.
pub(super) fn short_labels(device: &Device) -> Labels {
    let mut labels = id_labels(&device.id);
    if device.kind == DeviceKind::Gpu {
        labels.push(("UUID", or_blank(device.uuid.as_ref())));
        labels.push(("modelName", or_blank(device.model.as_ref())));
    }
    labels
}

fn speed_series(card: &Device, (test, select): SpeedOfTest) -> Option<(Labels, u64)> {
    let speed = select(card.speeds.as_deref()?)?;
    let mut labels = short_labels(card);
    labels.push(("test", test.into()));
    Some((labels, (GIGA * exactly(speed.measured)).round() as u64))
}

/// The metrics of the cards among these devices. What a card does not report has no series.
pub(super) fn of_cards(judged: &[Device]) -> String {
    let speeds = |tests: &'static [SpeedOfTest]| {
        let of_card = move |card| {
            tests
                .iter()
                .filter_map(move |&test| speed_series(card, test))
        };
        judged.iter().flat_map(of_card)
    };
    let mut text = gauge(
        "gpu_speed_bytes_per_second",
        "How fast the card last moved data in that test",
        speeds(&OF_BYTES),
    );
    text += &gauge(
        "gpu_speed_operations_per_second",
        "How fast the card last computed in that test, in floating-point operations",
        speeds(&OF_ARITHMETIC),
    );
    for figure in FIGURES {
        let series = judged.iter().filter_map(|card| {
            let value = (figure.read)(&card.measurements()?)?;
            Some((short_labels(card), value))
        });
        text += &gauge(figure.name, figure.help, series);
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_card_has_a_series_for_each_figure_that_it_reports_and_no_other() {
        let text = super::of_cards(&crate::fixture::fleet().devices[..1]);
        let card = r#"Hostname="n1",hostname="n1",gpu="0",modelName="NVIDIA H200""#;
        let series: Vec<_> = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(|line| line.replace(card, "CARD"))
            .collect();
        assert_eq!(
            series,
            [
                r#"fleetctl_gpu_speed_bytes_per_second{CARD,test="march"} 4300000000000"#,
                r#"fleetctl_gpu_speed_operations_per_second{CARD,test="matmul"} 48120100000000"#,
                "fleetctl_gpu_peak_temperature_celsius{CARD} 81",
                "fleetctl_gpu_heating_power_watts{CARD} 650",
                "fleetctl_gpu_ecc_corrected_errors{CARD} 2",
                "fleetctl_gpu_wrong_values{CARD} 0",
            ]
        );
    }
}
