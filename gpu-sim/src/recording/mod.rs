//! A node whose NVML answers are those of a real `nvidia-smi -q`.

mod answers;
mod dump;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::dump::Entries;
use crate::model::{DriverVersion, Model};
use crate::profile::{PciAddress, Profile};

/// The XML of eight cards has under half a MiB.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// One dump of `nvidia-smi -q`, read but not yet interpreted.
pub struct Recording {
    /// The version of the driver that it was taken under.
    pub driver: Option<String>,
    cards: Vec<Entries>,
}

/// One card of a dump.
pub struct RecordedCard {
    /// The model, which gives the SMs and the speeds. A dump says nothing of those.
    pub model: Model,
    /// What NVML said of the card.
    pub profile: Profile,
    /// Its UUID, if the dump has one.
    pub uuid: Option<u128>,
}

/// Reads an address such as "00000000:3B:00.0".
fn pci_address(text: &str) -> Option<PciAddress> {
    let mut numbers = Vec::new();
    for part in text.split([':', '.']) {
        numbers.push(u32::from_str_radix(part, 16).ok()?);
    }
    let [domain, bus, device, _function] = numbers[..] else {
        return None;
    };
    Some(PciAddress {
        domain,
        bus,
        device,
    })
}

impl Recording {
    /// Reads one of the dumps in a file. `reading` counts them from 1.
    pub fn read(path: &Path, reading: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?
            .take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "it is larger than 16 MiB"
        );
        // A byte order mark overrides UTF-8, since PowerShell saves output as UTF-16.
        let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&bytes);
        Self::parse(&text, reading)
    }

    fn parse(text: &str, reading: usize) -> Result<Self> {
        let dumps = dump::parse(text)?;
        let count = dumps.len();
        ensure!(
            count > 0,
            "it describes no GPU: save the output of `nvidia-smi -q` or `nvidia-smi -q -x`"
        );
        let dump = dumps.into_iter().nth(reading.wrapping_sub(1));
        let dump =
            dump.with_context(|| format!("`reading` goes from 1 to its {count}, not {reading}"))?;
        // From driver 610 on, a remark follows the version.
        let driver = dump
            .driver
            .and_then(|text| text.split(' ').next().map(Into::into));
        Ok(Self {
            driver,
            cards: dump.cards,
        })
    }

    /// Its cards, as they would be under that driver.
    pub fn cards(&self, driver: &DriverVersion) -> Result<Vec<RecordedCard>> {
        let mut cards = Vec::new();
        let mut addresses = BTreeSet::new();
        for (index, entries) in (0..).zip(&self.cards) {
            let card = answers::card(entries, driver, index);
            let card = card.with_context(|| format!("in its GPU {index}"))?;
            addresses.insert(card.profile.pci.to_string());
            cards.push(card);
        }
        ensure!(
            addresses.len() == cards.len(),
            "two of its GPUs have one PCI address"
        );
        Ok(cards)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{LimitForm, Process};

    const TEXT: &str = "a title
==============NVSMI LOG==============
Driver Version      : 575.11 [a remark]
GPU 00000002:C1:00.0
    Product Name    : NVIDIA H200
    Clocks Event Reasons
        HW Slowdown : Active
            HW Power Brake Slowdown : Active
    FB Memory Usage
        Total       : 143000 MiB
        Reserved    : 600 MiB
        Used        : 70 MiB
    Temperature
        GPU Current Temp           : 31 C
        GPU T.Limit Temp           : 55 C
        GPU Shutdown T.Limit Temp  : -9 C
        GPU Slowdown T.Limit Temp  : -3 C
        Memory Current Temp        : N/A
    Clocks
        SM          : 90 MHz
    Processes
        Process ID  : 7
            Type    : C+G
            Used GPU Memory : 64 MiB
a line after it
";
    const XML: &str = "<?xml version='1.0' ?><nvidia_smi_log>
<driver_version>575.11</driver_version>
<gpu id='00000002:C1:00.0'><product_name>NVIDIA H200</product_name>
<clocks_event_reasons>
<clocks_event_reason_hw_slowdown>Active</clocks_event_reason_hw_slowdown>
<clocks_event_reason_hw_power_brake_slowdown>Active</clocks_event_reason_hw_power_brake_slowdown>
</clocks_event_reasons>
<fb_memory_usage><total>143000 MiB</total><reserved>600 MiB</reserved><used>70 MiB</used>
</fb_memory_usage>
<temperature><gpu_temp>31 C</gpu_temp><gpu_temp_tlimit>55 C</gpu_temp_tlimit>
<gpu_temp_max_tlimit_threshold>-9 C</gpu_temp_max_tlimit_threshold>
<gpu_temp_slow_tlimit_threshold>-3 C</gpu_temp_slow_tlimit_threshold></temperature>
<clocks><sm_clock>90 MHz</sm_clock></clocks>
<processes>
<process_info><type>C+G</type><used_memory>64 MiB</used_memory></process_info>
</processes>
</gpu></nvidia_smi_log>";

    fn profile(text: &str) -> Result<Profile> {
        let recording = Recording::parse(text, 1)?;
        let driver = DriverVersion::parse(recording.driver.as_deref().unwrap_or("550.1"))?;
        Ok(recording.cards(&driver)?.remove(0).profile)
    }

    #[test]
    fn text_and_xml_give_the_same_answers() {
        let card = profile(TEXT).unwrap();
        let thermal = card.thermal;
        assert_eq!(thermal.form, LimitForm::Margins);
        assert_eq!(thermal.slowdown_c, 89);
        assert_eq!(thermal.shutdown_c, 95);
        assert_eq!(card.pci.to_string(), "0002:c1:00");
        assert_eq!(card.taken_mib, 670);
        let braked = fleet_proto::HARDWARE_SLOWDOWN | fleet_proto::POWER_BRAKE;
        assert_eq!(card.lasting_throttle_reasons, braked);
        assert_eq!(
            card.processes,
            [Process {
                computes: true,
                draws: true,
                mib: Some(64)
            }]
        );
        assert_eq!(thermal.memory_above_core_c, None);
        assert_eq!(card.ecc, None);
        assert_eq!(card.fabric, None);
        for same in [
            XML,
            &TEXT.replace('\n', "\r\n\r\n"),
            &TEXT.replace('\n', "\n  "),
        ] {
            assert_eq!(profile(same).unwrap(), card);
        }
    }

    #[test]
    fn a_dump_that_is_not_whole_is_refused_in_plain_words() {
        let cut_at = |text: &'static str, mark| &text[..text.find(mark).unwrap()];
        for (text, words) in [
            (cut_at(TEXT, "    Temperature"), "cut short"),
            (cut_at(XML, "<clocks>"), "cut short"),
            ("nothing", "describes no GPU"),
            (&"<a>".repeat(99), "nest"),
        ] {
            let error = format!("{:#}", profile(text).unwrap_err());
            assert!(error.contains(words), "{error}");
        }
        assert!(Recording::parse(&TEXT.repeat(2), 2).is_ok() && Recording::parse(TEXT, 2).is_err());
    }

    #[test]
    fn no_damage_to_a_dump_makes_it_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = ["", "\n", "-", "99999999999", " : ", "<", "é", "    "];
        let mut read = 0;
        for _ in 0..3000 {
            let mut text = random.choice([TEXT, XML]).unwrap().to_owned();
            let start = random.usize(..text.len() - 9);
            text.replace_range(
                start..start + random.usize(..9),
                random.choice(pieces).unwrap(),
            );
            read += usize::from(profile(&text).is_ok());
        }
        assert!((100..2900).contains(&read), "{read}");
    }
}
