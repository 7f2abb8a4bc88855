//! What a card is built to do, from its own word and from the table of models.

use crate::Gpu;
use crate::tables::{CARDS, CardModel};

/// These are Turing without the tensor cores.
const WITHOUT_TENSOR_CORES: [&str; 10] = [
    "GTX 16", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000", "MX450", "MX550",
];

impl Gpu {
    /// The compute capability as a number: sm_61 is 61. It is 0 if that is unknown.
    pub fn target(&self) -> u32 {
        self.arch.trim_start_matches("sm_").parse().unwrap_or(0)
    }

    /// Volta and later have them, but for the smallest Turing cards.
    pub fn has_tensor_cores(&self) -> bool {
        let is_cut_down = self.target() == 75
            && WITHOUT_TENSOR_CORES
                .iter()
                .any(|name| self.model.contains(name));
        self.target() >= 70 && !is_cut_down
    }

    /// Whether it is a consumer card, which has no serial and adds fp16 products at half the rate.
    pub fn is_geforce(&self) -> bool {
        self.model.contains("GeForce") || self.model.contains("TITAN")
    }

    /// Whether it is a laptop's. The maker then chooses its memory, power and cooling, so its name
    /// says little of them.
    pub fn is_laptop(&self) -> bool {
        let ends_in_m = self.is_geforce() && self.model.ends_with('M');
        ends_in_m
            || ["Laptop", "Max-Q", "Mobile"]
                .iter()
                .any(|mark| self.model.contains(mark))
    }

    /// Its row in the table. A card with the same name and another size of memory is another card.
    fn listed(&self) -> Option<&'static CardModel> {
        let name = self.model.trim_start_matches("NVIDIA ");
        let card = CARDS
            .iter()
            .find(|card| card.model.trim_start_matches("NVIDIA ") == name)?;
        let same_size = card.memory_mib.abs_diff(self.memory_mib) <= card.memory_mib / 10;
        (same_size && !self.is_laptop()).then_some(card)
    }

    /// The peak speed of its memory. Where both the card and the table give one, it is the lower.
    pub fn rated_memory_gb_per_s(&self) -> Option<u32> {
        let listed = self.listed().map(|card| card.peak_gb_s);
        self.peak_gb_per_s
            .into_iter()
            .chain(listed)
            .filter(|&rate| rate > 0)
            .min()
    }

    /// How many NVLinks a module has in its baseboard. A card that takes a bridge has no rating.
    pub fn rated_nvlinks(&self) -> Option<u32> {
        self.listed()?.nvlinks
    }

    /// Whether it is a module on a baseboard, which has NVLinks without any bridge.
    pub fn is_module(&self) -> bool {
        self.rated_nvlinks().is_some() || self.model.contains("SXM")
    }

    /// The fp32 speed of so many SMs at the top clock, which a card under load seldom holds.
    pub fn rated_fp32_gflop_per_s(&self, sms: u32) -> Option<f64> {
        self.at_top_clock(sms, fp32_flops_an_sm_clock(self.target()))
    }

    /// The same for the tensor cores, in dense fp16 with fp32 sums.
    pub fn rated_tensor_gflop_per_s(&self, sms: u32) -> Option<f64> {
        if !self.has_tensor_cores() {
            return None;
        }
        let flops = tensor_flops_an_sm_clock(self.target(), self.is_geforce());
        self.at_top_clock(sms, flops)
    }

    fn at_top_clock(&self, sms: u32, flops_an_sm_clock: u32) -> Option<f64> {
        let gigahertz = f64::from(self.max_sm_clock_mhz?) / 1000.0;
        let rate = f64::from(sms) * f64::from(flops_an_sm_clock) * gigahertz;
        (rate > 0.0).then_some(rate)
    }
}

/// The fp32 operations that one SM does in a clock. A fused multiply-add counts as two.
pub fn fp32_flops_an_sm_clock(target: u32) -> u32 {
    match target {
        60 | 70..=80 => 128,
        _ => 256,
    }
}

/// The same for its tensor cores. From Turing on, a GeForce adds in fp32 at half the rate.
pub fn tensor_flops_an_sm_clock(target: u32, is_geforce: bool) -> u32 {
    match target {
        80 => 2048,
        90 => 4096,
        100..110 => 8192,
        75.. if is_geforce => 512,
        _ => 1024,
    }
}

/// The raw rate of one PCIe lane. A generation that is newer than these counts as the last.
pub fn pcie_gigatransfers(generation: u32) -> f64 {
    match generation {
        ..=1 => 2.5,
        2 => 5.0,
        3 => 8.0,
        4 => 16.0,
        5 => 32.0,
        6.. => 64.0,
    }
}

/// What a PCIe link can carry each way, once the line code has taken its share.
pub fn pcie_gb_per_s(generation: u32, lanes: u32) -> f64 {
    let payload_share = if generation < 3 {
        8.0 / 10.0
    } else {
        128.0 / 130.0
    };
    pcie_gigatransfers(generation) * payload_share * f64::from(lanes) / 8.0
}

/// Each way.
pub fn nvlink_gb_per_s(target: u32, links: u32) -> f64 {
    let of_one = match target {
        ..70 => 20.0,
        100.. => 50.0,
        _ => 25.0,
    };
    of_one * f64::from(links)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(model: &str, target: u32, memory_mib: u64) -> Gpu {
        Gpu {
            model: model.into(),
            arch: format!("sm_{target}"),
            memory_mib,
            ..Gpu::default()
        }
    }

    #[test]
    fn ratings_agree_with_the_data_sheets() {
        let a100 = Gpu {
            max_sm_clock_mhz: Some(1410),
            ..card("NVIDIA A100-SXM4-40GB", 80, 40_960)
        };
        let teraflops = |rate: Option<f64>| (rate.unwrap() / 100.0).round() / 10.0;
        assert_eq!(teraflops(a100.rated_fp32_gflop_per_s(108)), 19.5);
        assert_eq!(teraflops(a100.rated_tensor_gflop_per_s(108)), 311.9);
        assert_eq!(
            a100.rated_nvlinks().map(|links| nvlink_gb_per_s(80, links)),
            Some(300.0)
        );
        assert_eq!(pcie_gb_per_s(4, 16).round(), 32.0);
    }

    #[test]
    fn a_name_that_covers_several_cards_gives_no_rating() {
        assert_eq!(
            card("GeForce RTX 3060", 86, 12_288).rated_memory_gb_per_s(),
            Some(360)
        );
        assert_eq!(
            card("NVIDIA GeForce RTX 3060", 86, 8192).rated_memory_gb_per_s(),
            None
        );
        assert_eq!(
            card("NVIDIA GeForce GTX 950M", 50, 4096).rated_memory_gb_per_s(),
            None
        );
        let says_less = Gpu {
            peak_gb_per_s: Some(480),
            ..card("NVIDIA GeForce RTX 4070", 89, 12_282)
        };
        assert_eq!(says_less.rated_memory_gb_per_s(), Some(480));
    }
}
