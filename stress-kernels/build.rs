//! Lists the files of `src/catalogue`, so that a new test needs no `mod` line and no match arm.
//!
//! It writes one macro, which hands that list to `declare_tests!` in `src/catalogue.rs`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const CATALOGUE: &str = "src/catalogue";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={CATALOGUE}");
    let mut entries = Vec::new();
    for file in fs::read_dir(CATALOGUE)? {
        let file_name = file?.file_name();
        let file_name = file_name.to_string_lossy();
        // Editors keep hidden lock files beside the sources.
        if let Some(module) = file_name.strip_suffix(".rs")
            && !module.starts_with('.')
        {
            entries.push(format!("{module} => {},", variant_name(module)));
        }
    }
    entries.sort();

    let entries = entries.join(" ");
    let code = format!(
        "macro_rules! with_test_files {{ ($then:ident) => {{ $then! {{ {entries} }} }}; }}"
    );
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("test_files.rs"), code)?;
    Ok(())
}

/// The variant of `Test` that a module is for: `tensor_fp16` gives `TensorFp16`.
fn variant_name(module: &str) -> String {
    let mut name = String::new();
    for word in module.split('_') {
        let mut letters = word.chars();
        name.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        name.extend(letters);
    }
    name
}
