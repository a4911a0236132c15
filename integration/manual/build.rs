//! Makes each Rust block of the README and the manual a call of `run`.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut pages = vec![PathBuf::from("../../README.md")];
    for entry in fs::read_dir("../../docs")? {
        pages.extend(Some(entry?.path()).filter(|it| it.extension().is_some_and(|it| it == "md")));
    }
    println!("cargo::rerun-if-changed=../../README.md\ncargo::rerun-if-changed=../../docs");
    let mut calls = String::new();
    for page in pages {
        for rest in fs::read_to_string(&page)?.split("```rust\n").skip(1) {
            let (code, _) = rest.split_once("```").ok_or("a block has no end")?;
            let given = "Given { broker, quote, order, price }";
            writeln!(calls, "run({page:?}, async |{given}| {{\n{code}Ok(()) }});")?;
        }
    }
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("snippets.rs"), format!("{{{calls}}}"))?)
}
