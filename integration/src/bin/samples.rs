//! `samples FOLDER` starts a corpus there for each fuzz target. `samples TARGET FILE` replays one input.

use std::path::Path;

use fabricast_integration::fuzz::{TARGETS, run};

fn main() -> anyhow::Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [target, file] => run(target, &std::fs::read(file)?),
        [folder] => {
            for target in TARGETS {
                let folder = Path::new(folder).join(target.name);
                std::fs::create_dir_all(&folder)?;
                for (number, sample) in (target.samples)().iter().enumerate() {
                    std::fs::write(folder.join(format!("sample-{number}")), sample)?;
                }
            }
        }
        _ => anyhow::bail!("usage: samples FOLDER | samples TARGET FILE"),
    }
    Ok(())
}
