//! What the logs say in passing: which card is which, which the job used, and the versions.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{Clue, Log};

/// The first CUDA toolkit for each compute capability, and cards that have it.
const GENERATIONS: [(u32, u32, &[&str]); 8] = [
    (120, 128, &["RTX 50"]),
    (100, 128, &["B200"]),
    (90, 118, &["H100", "H200"]),
    // Ada runs what was built for Ampere, and Ampere's 8.6 what was built for 8.0.
    (89, 110, &["RTX 40", "L40"]),
    (80, 110, &["RTX 30", "RTX A", "A100"]),
    (75, 100, &["RTX 20", "GTX 16", "Tesla T4"]),
    (70, 90, &[]),
    (60, 80, &[]),
];

pub type Said<'a> = (&'a Log, &'a Clue);

#[derive(Default)]
pub struct Context<'a> {
    facts: Vec<Said<'a>>,
    /// By node and then index or UUID.
    addresses: BTreeMap<(&'a str, String), &'a str>,
}

/// 11.8 is 118.
fn tenths(version: &str) -> Option<u32> {
    let (major, minor) = version.split_once('.')?;
    major
        .parse::<u32>()
        .ok()?
        .checked_mul(10)?
        .checked_add(minor.parse::<u32>().ok()?.min(9))
}

pub fn version(tenths: u32) -> String {
    format!("{}.{}", tenths / 10, tenths % 10)
}

impl<'a> Context<'a> {
    pub fn new(logs: &'a [Log]) -> Self {
        let all = logs
            .iter()
            .flat_map(|log| log.clues.iter().map(move |clue| (log, clue)));
        let mut context = Self {
            facts: all.filter(|(_, clue)| clue.code == "context").collect(),
            ..Self::default()
        };
        let uuid = |clue: &Clue| clue.values.get("uuid").cloned();
        for (_, clue) in context
            .facts
            .iter()
            .filter(|(_, clue)| !clue.pci_address.is_empty())
        {
            let by_index = clue.gpu.map(|gpu| (&*clue.node, gpu.to_string()));
            context.addresses.extend(
                by_index
                    .into_iter()
                    .chain(uuid(clue).map(|uuid| ("", uuid)))
                    .map(|key| (key, &*clue.pci_address)),
            );
        }
        for (_, clue) in &context.facts {
            if let Some((gpu, &address)) = clue
                .gpu
                .zip(uuid(clue).and_then(|uuid| context.addresses.get(&("", uuid))))
            {
                context
                    .addresses
                    .insert((&clue.node, gpu.to_string()), address);
            }
        }
        context
    }

    fn values(&self, name: &'static str) -> impl Iterator<Item = (&'a str, Said<'a>)> {
        self.facts
            .iter()
            .filter_map(move |&said| Some((&**said.1.values.get(name)?, said)))
    }

    /// As `NODE/gpuN` where that is known, and otherwise by its PCI address.
    pub fn device_id(&self, clue: &Clue) -> Option<String> {
        let on_node = |node: &'a str| {
            self.addresses
                .range((node, String::new())..)
                .take_while(move |((own, _), _)| *own == node)
        };
        let node = self
            .addresses
            .keys()
            .map(|key| key.0)
            .find(|&node| node == clue.node)
            .unwrap_or("");
        let listed = on_node(node)
            .filter(|(_, address)| **address == clue.pci_address)
            .find_map(|((_, index), _)| index.parse::<u32>().ok());
        let card = listed
            .or(clue.gpu)
            .map(|index| format!("gpu{index}"))
            .or(crate::device::known(&clue.pci_address))?;
        Some(if clue.node.is_empty() {
            card
        } else {
            format!("{}/{card}", clue.node)
        })
    }

    /// The addresses of the cards that the job says it used, if every one of them is known.
    pub fn job_cards(&self) -> Option<BTreeSet<String>> {
        let address = |name: &str| match name.split(':').collect::<Vec<_>>()[..] {
            [domain, bus, device] => Some(
                format!(
                    "{:04x}:{bus}:{device}.0",
                    u32::from_str_radix(domain, 16).ok()?
                )
                .to_lowercase(),
            ),
            // NCCL packs domain, bus, device and function into one number.
            [packed] if packed.len() >= 4 && !packed.starts_with("GPU-") => {
                let id = u64::from_str_radix(packed, 16).ok()?;
                Some(format!(
                    "{:04x}:{:02x}:{:02x}.0",
                    id >> 20,
                    id >> 12 & 0xff,
                    id >> 4 & 0xff
                ))
            }
            _ => self
                .addresses
                .get(&("", name.into()))
                .map(|address| (*address).into()),
        };
        let names = self
            .values("job_cards")
            .flat_map(|(list, _)| list.split(',').map(str::trim));
        names
            .map(address)
            .collect::<Option<BTreeSet<_>>>()
            .filter(|cards| !cards.is_empty())
    }

    pub fn stress_passed(&self, log: &Log) -> bool {
        self.values("stress_passed")
            .any(|(_, said)| std::ptr::eq(said.0, log))
    }

    fn toolkits(&self) -> impl Iterator<Item = (u32, Said<'a>)> {
        let tagged = self
            .values("toolkit_tag")
            .filter_map(|(tag, said)| Some((tag.parse().ok()?, said)));
        self.values("toolkit")
            .filter_map(|(text, said)| Some((tenths(text)?, said)))
            .chain(tagged)
            .filter(|(toolkit, _)| *toolkit >= 60)
    }

    /// The newest toolkit that is mentioned, and the first that the newest card needs, if that is later.
    pub fn toolkit_older_than_card(&self) -> Option<[(u32, Said<'a>); 2]> {
        let by_capability = |text: &str| {
            GENERATIONS
                .iter()
                .find(|it| tenths(text).is_some_and(|capability| capability >= it.0))
        };
        let by_model = |model: &str| {
            GENERATIONS
                .iter()
                .find(|it| it.2.iter().any(|name| model.contains(name)))
        };
        let capabilities = self
            .values("capability")
            .filter_map(|(text, said)| Some((by_capability(text)?.1, said)));
        let needed = capabilities
            .chain(
                self.values("model")
                    .filter_map(|(model, said)| Some((by_model(model)?.1, said))),
            )
            .max_by_key(|it| it.0)?;
        self.toolkits()
            .max_by_key(|it| it.0)
            .filter(|toolkit| toolkit.0 < needed.0)
            .map(|toolkit| [toolkit, needed])
    }

    /// Within one major version, an older driver still runs what a newer toolkit built.
    pub fn driver_older_than_toolkit(&self) -> Option<[(u32, Said<'a>); 2]> {
        let driver = self
            .values("driver_cuda")
            .filter_map(|(text, said)| Some((tenths(text)?, said)))
            .max_by_key(|it| it.0)?;
        self.toolkits()
            .min_by_key(|it| it.0)
            .filter(|toolkit| toolkit.0 / 10 > driver.0 / 10)
            .map(|toolkit| [driver, toolkit])
    }
}
