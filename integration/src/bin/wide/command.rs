//! Lines through `fabricast pub` and `sub`, between two pipes.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{Case, Feature, TIME};

pub fn time(Case { feature, size }: Case) -> Result<Option<f64>> {
    let (pub_flags, sub_flags, route) = match feature {
        Feature::Plain => ("", "", "auto"),
        Feature::Multicast => ("", "", "multicast"),
        Feature::History => ("--history 12", "", "auto"),
        Feature::Queue => ("", "--queue workers", "auto"),
        _ => return Ok(None),
    };
    let program = std::env::current_exe()?.with_file_name("fabricast");
    let command = |words: String| {
        let mut command = Command::new(&program);
        command.args(words.split_whitespace()).env("FABRICAST_ROUTE", route).stderr(Stdio::null());
        command
    };
    let mut sink = command(format!("sub wide {sub_flags}")).stdout(Stdio::piped()).spawn()?;
    let mut source =
        command(format!("pub wide --wait-for 1 {pub_flags}")).stdin(Stdio::piped()).spawn()?;
    let (mut input, mut output) =
        source.stdin.take().zip(sink.stdout.take()).context("no pipes")?;
    input.write_all(b"\n").and(output.read_exact(&mut [0]))?;

    let lines = [vec![b'x'; size], vec![b'\n']].concat().repeat(1 + (64 << 10) / size);
    let start = Instant::now();
    let writer = std::thread::spawn(move || {
        while start.elapsed() < TIME {
            input.write_all(&lines)?;
        }
        input.write_all(b"!")
    });
    let (mut buffer, mut bytes) = (vec![0; 64 << 10], 0);
    loop {
        let read = output.read(&mut buffer)?;
        ensure!(read > 0, "sub has ended");
        bytes += read;
        if buffer[read.saturating_sub(2)..read].contains(&b'!') {
            break;
        }
    }
    let rate = (bytes / (size + 1)) as f64 / start.elapsed().as_secs_f64();
    writer.join().map_err(|_| anyhow!("the writer panicked"))??;
    ensure!(source.wait()?.success(), "pub failed");
    sink.kill().and(sink.wait())?;
    Ok(Some(rate))
}
