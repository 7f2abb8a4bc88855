//! Reads what `nvidia-smi -q` prints, as text or as XML, into one flat form.

use anyhow::{Result, bail, ensure};
use quick_xml::events::Event;

/// Real dumps nest six deep.
const MOST_DEPTH: usize = 16;
/// A longer name is none of nvidia-smi's.
const LONGEST_NAME: usize = 80;

/// One value of a dump.
#[derive(Debug)]
struct Entry {
    /// The names of its sections and its own, such as `temperature/gpu_current_temp`.
    path: String,
    value: String,
}

impl Entry {
    fn matches(&self, wanted: &str) -> bool {
        match wanted.strip_prefix('*') {
            Some(end) => self.path.ends_with(end),
            None => self.path == wanted,
        }
    }
}

/// All that a dump says of one card, in the order of the dump.
///
/// A value is looked up under several paths, since the text, the XML and each driver name it
/// differently. `paths` are separated by spaces. Each is a whole path, or the end of one after `*`.
#[derive(Debug, Default)]
pub struct Entries(Vec<Entry>);

/// The output of one run of nvidia-smi.
#[derive(Debug, Default)]
pub struct Dump {
    /// What it gives as the driver's version.
    pub driver: Option<String>,
    /// What it says of each card.
    pub cards: Vec<Entries>,
}

impl Entries {
    fn add(&mut self, path: &str, value: &str) {
        self.0.push(Entry {
            path: path.into(),
            value: value.into(),
        });
    }

    /// Every value under those paths.
    pub fn all<'a>(&'a self, paths: &'a str) -> impl Iterator<Item = &'a str> {
        let is_wanted = move |entry: &&Entry| paths.split(' ').any(|path| entry.matches(path));
        let wanted = self.0.iter().filter(is_wanted);
        wanted.map(|entry| entry.value.as_str())
    }

    /// The first value that says something.
    pub fn text<'a>(&'a self, paths: &'a str) -> Option<&'a str> {
        self.all(paths)
            .find(|value| !value.is_empty() && *value != "N/A")
    }

    /// The first value that is a number, without its unit.
    pub fn number(&self, paths: &str) -> Option<f64> {
        self.all(paths).find_map(number)
    }

    /// The first value that is a yes or a no.
    pub fn flag(&self, paths: &str) -> Option<bool> {
        self.all(paths).find_map(|value| match value {
            "Yes" | "True" | "Enabled" | "Active" => Some(true),
            "No" | "False" | "Disabled" | "Not Active" => Some(false),
            _ => None,
        })
    }
}

/// The number in a value such as "35 C", "16x" or "67.74 W".
pub fn number(value: &str) -> Option<f64> {
    let digits = value.split([' ', 'x']).next()?;
    let number: f64 = digits.parse().ok()?;
    number.is_finite().then_some(number)
}

/// A name as a part of a path: "GPU T.Limit Temp" becomes `gpu_t_limit_temp`.
fn key(name: &str) -> String {
    let words = name
        .split(|letter: char| !letter.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let mut key = words.collect::<Vec<_>>().join("_").to_lowercase();
    key.truncate(LONGEST_NAME);
    key
}

/// Reads every dump that has a card. A file may hold several, among other text.
pub fn parse(text: &str) -> Result<Vec<Dump>> {
    let mut dumps = if text.trim_start().starts_with('<') {
        parse_xml(text)?
    } else {
        parse_text(text)?
    };
    dumps.retain(|dump| !dump.cards.is_empty());
    Ok(dumps)
}

/// A line of the text, under which the lines with more indentation belong.
struct Section {
    indent: usize,
    key: String,
}

fn parse_text(text: &str) -> Result<Vec<Dump>> {
    let mut dumps = Vec::new();
    let mut dump = Dump::default();
    // The sections that the line is in. The first is the card's own line.
    let mut sections: Vec<Section> = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        if line.contains("=NVSMI LOG=") {
            dumps.push(std::mem::take(&mut dump));
        }
        let indent = line.len() - line.trim_start().len();
        sections.retain(|open| open.indent < indent);
        let (name, value) = line.split_once(" :").unwrap_or((line, ""));
        let key = key(name);
        let value = value.trim();

        if sections.is_empty() {
            if let Some(address) = line.trim().strip_prefix("GPU ")
                && super::pci_address(address).is_some()
            {
                let mut card = Entries::default();
                card.add("id", address);
                dump.cards.push(card);
                sections.push(Section { indent, key });
            } else if key == "driver_version" {
                dump.driver.get_or_insert(value.into());
            }
        } else if let Some(card) = dump.cards.last_mut() {
            sections.push(Section { indent, key });
            ensure!(
                sections.len() <= MOST_DEPTH,
                "its sections nest more than {MOST_DEPTH} deep"
            );
            let path: Vec<_> = sections[1..].iter().map(|open| &*open.key).collect();
            card.add(&path.join("/"), value);
        }
    }
    dumps.push(dump);
    Ok(dumps)
}

fn parse_xml(text: &str) -> Result<Vec<Dump>> {
    let mut reader = quick_xml::Reader::from_str(text);
    let mut dumps = Vec::new();
    // The elements that are open, from the root on.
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
                    ([_root], _) => dumps.push(Dump::default()),
                    ([_root, gpu], Some(dump)) if gpu == "gpu" => {
                        let mut card = Entries::default();
                        if let Some(id) = element.try_get_attribute("id")? {
                            card.add("id", &id.value);
                        }
                        dump.cards.push(card);
                    }
                    _ => {}
                }
            }
            Event::Text(value) => {
                if let Some(dump) = dumps.last_mut() {
                    add_xml_value(dump, &path, value.trim());
                }
            }
            Event::End(_) => {
                path.pop();
            }
            Event::Eof if path.is_empty() => return Ok(dumps),
            Event::Eof => bail!("it is cut short: save the whole output of `nvidia-smi -q -x`"),
            _ => {}
        }
    }
}

fn add_xml_value(dump: &mut Dump, path: &[String], value: &str) {
    match path {
        [_root, name] if name == "driver_version" => dump.driver = Some(value.into()),
        [_root, gpu, inner @ ..] if gpu == "gpu" && !value.is_empty() => {
            if let Some(card) = dump.cards.last_mut() {
                card.add(&inner.join("/"), value);
            }
        }
        _ => {}
    }
}
