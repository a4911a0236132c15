//! `fabricast keygen`, `config` and `completions`.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use fabricast::{ConfigBuilder, Error, Keys, Layer, Setting};

use crate::output::{self, Format, or_dash, table};
use crate::tell;

pub fn keygen(path: &Path) -> Result<()> {
    let keys = Keys::generate()?;
    let created = File::options().write(true).create_new(true).mode(0o600).open(path);
    let mut file = created.with_context(|| format!("cannot make a new file {path:?}"))?;
    let written = file.write_all(keys.reveal().as_bytes()).and_then(|()| file.sync_all());
    written
        .inspect_err(|_| drop(std::fs::remove_file(path)))
        .with_context(|| format!("cannot write {path:?}"))?;
    tell(format_args!(
        "{path:?} has the key {}; copy it to every host, and give it as --key-file",
        keys.fingerprints().concat()
    ));
    Ok(())
}

pub fn config(builder: ConfigBuilder, format: Format) -> Result<()> {
    let (config, settings) = builder.explain()?;
    if config.needs_key() {
        tell(format_args!("a broker would not start: {}", Error::Unprotected(config.address())));
    }
    let fingerprints = config.keys().map(|keys| keys.fingerprints().join(" and "));
    let row = |Setting { name, value, from, .. }: &Setting| {
        let from = match from {
            Layer::Default => "default".into(),
            Layer::File(path) => path.display().to_string(),
            Layer::Variable(name) => name.clone(),
            Layer::Program => "flag".into(),
        };
        let keys =
            fingerprints.as_ref().filter(|_| *name == "key_file").map(|it| format!(" ({it})"));
        [name.to_string(), or_dash(value.as_ref()) + &keys.unwrap_or_default(), from]
            .map(|it| it.escape_debug().to_string())
    };
    format
        .print(&settings, || table(["SETTING", "VALUE", "FROM"], settings.iter().map(row)))
        .map(drop)
}

pub fn completions(shell: clap_complete::Shell, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "fabricast", &mut script);
    output::write(&script).map(drop)
}
