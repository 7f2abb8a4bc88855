//! Reads what `nvidia-smi -q` prints, as text or as XML, into one flat form.

use anyhow::{Result, bail, ensure};
use quick_xml::events::Event;

/// Real dumps nest six deep.
const MOST_DEPTH: usize = 16;
/// A longer name is none of nvidia-smi's.
const LONGEST_NAME: usize = 80;

/// Each value with its path, such as `temperature/gpu_current_temp`, in the order of the dump.
#[derive(Debug, Default)]
pub struct Entries(Vec<(String, String)>);

#[derive(Debug, Default)]
pub struct Dump {
    pub driver: Option<String>,
    pub cards: Vec<Entries>,
}

impl Entries {
    /// `paths` are separated by spaces. Each is a whole path, or the end of one after `*/`.
    pub fn all<'a>(&'a self, paths: &'a str) -> impl Iterator<Item = &'a str> {
        let is_wanted = |path: &str| {
            paths.split(' ').any(|wanted| {
                wanted
                    .strip_prefix('*')
                    .map_or(path == wanted, |end| path.ends_with(end))
            })
        };
        self.0
            .iter()
            .filter(move |(path, _)| is_wanted(path))
            .map(|(_, value)| value.as_str())
    }

    pub fn text<'a>(&'a self, paths: &'a str) -> Option<&'a str> {
        self.all(paths)
            .find(|value| !value.is_empty() && *value != "N/A")
    }

    pub fn number(&self, paths: &str) -> Option<f64> {
        self.all(paths).find_map(number)
    }

    pub fn flag(&self, paths: &str) -> Option<bool> {
        self.all(paths).find_map(|value| match value {
            "Yes" | "True" | "Enabled" | "Active" => Some(true),
            "No" | "False" | "Disabled" | "Not Active" => Some(false),
            _ => None,
        })
    }
}

/// Of "35 C", "16x" or "67.74 W".
pub fn number(value: &str) -> Option<f64> {
    value
        .split([' ', 'x'])
        .next()?
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
}

/// "GPU T.Limit Temp" is `gpu_t_limit_temp`.
fn key(name: &str) -> String {
    let words = name
        .split(|letter: char| !letter.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let mut key = words.collect::<Vec<_>>().join("_").to_lowercase();
    key.truncate(LONGEST_NAME);
    key
}

/// A file may hold several, among other text.
pub fn parse(text: &str) -> Result<Vec<Dump>> {
    let mut dumps = if text.trim_start().starts_with('<') {
        parse_xml(text)?
    } else {
        parse_text(text)?
    };
    dumps.retain(|dump| !dump.cards.is_empty());
    Ok(dumps)
}

fn parse_text(text: &str) -> Result<Vec<Dump>> {
    let mut dumps = vec![Dump::default()];
    // The indentation and the key of each open section, with the card's own line first.
    let mut sections: Vec<(usize, String)> = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        if line.contains("=NVSMI LOG=") {
            dumps.push(Dump::default());
        }
        let indent = line.len() - line.trim_start().len();
        sections.retain(|(open, _)| *open < indent);
        let (name, value) = line
            .split_once(" :")
            .map_or((line, ""), |(name, value)| (name, value.trim()));
        let Some(dump) = dumps.last_mut() else {
            continue;
        };

        if sections.is_empty() {
            if let Some(address) = line
                .trim()
                .strip_prefix("GPU ")
                .filter(|it| super::pci_address(it).is_some())
            {
                dump.cards
                    .push(Entries(vec![("id".into(), address.into())]));
                sections.push((indent, String::new()));
            } else if key(name) == "driver_version" {
                dump.driver.get_or_insert(value.into());
            }
        } else if let Some(card) = dump.cards.last_mut() {
            sections.push((indent, key(name)));
            ensure!(
                sections.len() <= MOST_DEPTH,
                "its sections nest more than {MOST_DEPTH} deep"
            );
            let path: Vec<_> = sections[1..].iter().map(|(_, key)| key.as_str()).collect();
            card.0.push((path.join("/"), value.into()));
        }
    }
    Ok(dumps)
}

fn parse_xml(text: &str) -> Result<Vec<Dump>> {
    let mut reader = quick_xml::Reader::from_str(text);
    let mut dumps = Vec::new();
    let mut path: Vec<String> = Vec::new();
    loop {
        match reader.read_event()? {
            Event::Start(element) => {
                path.push(key(element.name().as_ref()));
                ensure!(
                    path.len() <= MOST_DEPTH,
                    "its elements nest more than {MOST_DEPTH} deep"
                );
                match (&path[..], dumps.last_mut()) {
                    ([_], _) => dumps.push(Dump::default()),
                    ([_, gpu], Some(dump)) if gpu == "gpu" => {
                        let id = element
                            .try_get_attribute("id")?
                            .map(|id| ("id".into(), id.value.into_owned()));
                        dump.cards.push(Entries(id.into_iter().collect()));
                    }
                    _ => {}
                }
            }
            Event::Text(value) => {
                let value = value.trim().to_owned();
                match (&path[..], dumps.last_mut()) {
                    ([_, name], Some(dump)) if name == "driver_version" => {
                        dump.driver = Some(value)
                    }
                    ([_, gpu, inner @ ..], Some(dump)) if gpu == "gpu" && !value.is_empty() => {
                        dump.cards
                            .last_mut()
                            .into_iter()
                            .for_each(|card| card.0.push((inner.join("/"), value.clone())));
                    }
                    _ => {}
                }
            }
            Event::End(_) => drop(path.pop()),
            Event::Eof if path.is_empty() => return Ok(dumps),
            Event::Eof => bail!("it is cut short: save the whole output of `nvidia-smi -q -x`"),
            _ => {}
        }
    }
}
