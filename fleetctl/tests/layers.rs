//! Keeps the binary's modules in the layers that `src/main.rs` describes, by reading its source.
#![allow(clippy::expect_used, clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use walkdir::WalkDir;

/// From the top down. A layer may import only from those after it.
const LAYERS: [&str; 9] = [
    "commands",
    "client",
    "launcher",
    "recordings",
    "output",
    "config",
    "cli",
    "exit",
    "shutdown",
];

/// The names of a module and its parents, outermost first. That of `main.rs` is empty.
type ModulePath = Vec<String>;

/// Each file's module, and its code without comments or unit tests.
static SOURCES: LazyLock<BTreeMap<ModulePath, String>> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = BTreeMap::new();
    for entry in WalkDir::new(&root) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let module = module_of(path.strip_prefix(&root).unwrap());
            sources.insert(module, product_code(&text));
        }
    }
    sources
});

fn module_of(file: &Path) -> ModulePath {
    let without_extension = file.with_extension("");
    let names = without_extension.iter().map(|name| name.to_str().unwrap());
    let names = names.filter(|&name| name != "mod" && name != "main");
    names.map(String::from).collect()
}

fn product_code(text: &str) -> String {
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    let code = lines.filter(|line| !line.trim_start().starts_with("//"));
    code.collect::<Vec<_>>().join("\n")
}

/// The paths that `text` starts with. `a::{b, c}` gives `a::b` and `a::c`.
fn leading_paths(text: &str) -> Vec<String> {
    let is_in_path = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    let (path, rest) = text.split_at(text.find(|c| !is_in_path(c)).unwrap());
    let Some(group) = rest.strip_prefix('{') else {
        return vec![path.into()];
    };
    let (members, _) = group.split_once('}').unwrap();
    let members = members.split_terminator(',').map(str::trim);
    members.map(|member| format!("{path}{member}")).collect()
}

/// The module whose file a path leads into, when it is written in the module `from`.
fn resolve(from: &ModulePath, path: &str) -> ModulePath {
    let mut module = from.clone();
    for name in path.split("::") {
        match name {
            "crate" => module.clear(),
            "super" => module.truncate(module.len() - 1),
            "self" => {}
            _ => module.push(name.into()),
        }
    }
    while !SOURCES.contains_key(&module) {
        module.pop();
    }
    module
}

/// The other files that a file names by a path, or declares with `mod`.
fn imports(module: &ModulePath) -> BTreeSet<ModulePath> {
    let code = &SOURCES[module];
    let mut imported = BTreeSet::new();
    for keyword in ["crate::", "super::"] {
        for (start, _) in code.match_indices(keyword) {
            let is_within_path = code[..start].ends_with("::");
            if !is_within_path {
                let paths = leading_paths(&code[start..]);
                imported.extend(paths.iter().map(|path| resolve(module, path)));
            }
        }
    }
    let is_child = |other: &&ModulePath| other.split_last().is_some_and(|(_, up)| up == module);
    imported.extend(SOURCES.keys().filter(is_child).cloned());
    imported.remove(module);
    imported
}

/// 0 is `main.rs`, and each layer is one deeper than the one above it.
fn depth(module: &ModulePath) -> usize {
    let Some(top) = module.first() else { return 0 };
    let position = LAYERS.iter().position(|layer| layer == top);
    1 + position.expect("a new top-level module needs a place in LAYERS")
}

fn verb_of(module: &ModulePath) -> Option<&str> {
    match module.as_slice() {
        [layer, verb, ..] if layer == "commands" => Some(verb),
        _ => None,
    }
}

#[test]
fn imports_are_found_in_every_form() {
    let module = |path: &str| path.split("::").map(String::from).collect::<ModulePath>();
    let found = imports(&module("client::session"));
    for expected in ["client::remote", "cli", "launcher", "output"] {
        assert!(found.contains(&module(expected)), "{expected}: {found:?}");
    }
}

#[test]
fn no_layer_imports_one_above_it() {
    for module in SOURCES.keys() {
        for imported in imports(module) {
            let is_downward = depth(&imported) >= depth(module);
            assert!(is_downward, "{module:?} imports {imported:?}");
        }
    }
}

#[test]
fn no_verb_imports_another() {
    for module in SOURCES.keys() {
        let Some(verb) = verb_of(module) else {
            continue;
        };
        for imported in imports(module) {
            let is_foreign = verb_of(&imported).is_some_and(|other| other != verb);
            assert!(!is_foreign, "{module:?} imports {imported:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    // Files that import none of the remaining ones are taken away until no more can be.
    let mut remaining: BTreeSet<ModulePath> = SOURCES.keys().cloned().collect();
    let is_free = |module: &ModulePath, remaining: &_| imports(module).is_disjoint(remaining);
    while let Some(free) = remaining.iter().rfind(|module| is_free(module, &remaining)) {
        remaining.remove(&free.clone());
    }
    assert!(remaining.is_empty(), "there is a circle in {remaining:?}");
}

#[test]
fn the_operating_system_is_left_to_the_platform_crate() {
    for (module, code) in SOURCES.iter() {
        for name in [
            "os::unix",
            "os::fd",
            "signal::unix",
            "rustix",
            "signal_hook",
        ] {
            assert!(!code.contains(name), "{module:?} uses {name}");
        }
    }
}
