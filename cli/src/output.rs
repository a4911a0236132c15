//! Tables and JSON on standard output.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `value` as one line of JSON, or else as text. False if the reader has gone.
    pub fn print<D: Display>(
        self,
        value: &impl Serialize,
        text: impl FnOnce() -> D,
    ) -> Result<bool> {
        if self.json { line(serde_json::to_string(value)?) } else { line(text()) }
    }
}

/// False if the reader has gone.
pub fn line(text: impl Display) -> Result<bool> {
    write(format!("{text}\n").as_bytes())
}

/// False if the reader has gone.
pub fn write(bytes: &[u8]) -> Result<bool> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the output"),
    }
}

pub fn table<'a>(
    heads: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item: IntoIterator<Item = String>>,
) -> String {
    let heads = heads.into_iter().map(String::from).collect();
    let rows = std::iter::once(heads).chain(rows.into_iter().map(Vec::from_iter));
    let mut table = tabled::builder::Builder::from_iter(rows).build();
    table.with((tabled::settings::Style::empty(), tabled::settings::Padding::new(0, 2, 0, 0)));
    table.to_string().lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |it| it.to_string())
}

/// In at most five characters: 999, 1.23k, 45.6M.
pub fn short(number: f64) -> String {
    let (scaled, prefix) =
        ["k", "M", "G", "T", "P"].into_iter().fold((number, ""), |(value, prefix), next| {
            if value >= 999.5 { (value / 1000.0, next) } else { (value, prefix) }
        });
    let decimals = if prefix.is_empty() {
        0
    } else {
        usize::from(scaled < 99.95) + usize::from(scaled < 9.995)
    };
    format!("{scaled:.decimals$}{prefix}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_number_that_rounds_up_takes_the_next_prefix() {
        let numbers = [0.0, 999.4, 999.5, 9996.0, 99_960.0, 45_600_000.0];
        assert_eq!(numbers.map(super::short), ["0", "999", "1.00k", "10.0k", "100k", "45.6M"]);
    }
}
