//! `fabricast sub`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use fabricast::{Batch, Broker, RecvError, Subscriber};

use crate::{signals, tell};

const AFTER_A_GAP: u8 = 3;

#[derive(Args)]
pub struct Options {
    /// Words joined by dots, such as logs.web
    topic: String,
    /// Exit after this many messages, counting those in gaps
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

struct Printer<W> {
    output: W,
    wanted: u64,
    seen: u64,
    had_gap: bool,
}

pub fn run(broker: &Broker, options: &Options) -> Result<ExitCode> {
    let mut subscriber = broker.subscribe::<[u8]>(&options.topic)?;
    // Standard output's own buffer would search all that is written for a line's end.
    let output =
        std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned().map(std::fs::File::from);
    let output = BufWriter::with_capacity(64 << 10, output.context("standard output is closed")?);
    let mut printer =
        Printer { output, wanted: options.count.unwrap_or(u64::MAX), seen: 0, had_gap: false };
    match printer.print_all(&mut subscriber) {
        // The reader has all that it wants.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {}
        Err(error) if error.is::<io::Error>() => {
            return Err(error.context("cannot write the output"));
        }
        printed => printed?,
    }
    let is_short = options.count.is_some_and(|count| printer.seen < count);
    let status = signals::status().filter(|_| is_short).unwrap_or(ExitCode::SUCCESS);
    Ok(if printer.had_gap { AFTER_A_GAP.into() } else { status })
}

impl<W: Write> Printer<W> {
    fn print_all(&mut self, subscriber: &mut Subscriber<[u8]>) -> Result<()> {
        while self.seen < self.wanted {
            let received = match subscriber.try_recv_batch().transpose() {
                Some(received) => received,
                None => {
                    self.output.flush()?;
                    subscriber.recv_batch_blocking()
                }
            };
            match received {
                Ok(batch) => self.print(batch)?,
                Err(RecvError::Stopped) if signals::status().is_some() => break,
                Err(error @ RecvError::Stopped) => return Err(error.into()),
                Err(error) => self.report(error)?,
            }
        }
        Ok(self.output.flush()?)
    }

    fn print(&mut self, batch: Batch<'_, [u8]>) -> Result<()> {
        for message in batch.take((self.wanted - self.seen).try_into().unwrap_or(usize::MAX)) {
            self.output.write_all(message?)?;
            self.output.write_all(b"\n")?;
            self.seen += 1;
        }
        Ok(())
    }

    fn report(&mut self, error: RecvError) -> Result<()> {
        self.output.flush()?;
        match &error {
            RecvError::Gap(gap) => {
                self.had_gap = true;
                self.seen = self.seen.saturating_add(gap.sequences.end - gap.sequences.start);
            }
            // Nothing would ever come. Later, it is one stray publisher, and is told as an event.
            RecvError::Mismatch(_) if self.seen == 0 => return Err(error.into()),
            RecvError::Mismatch(_) => return Ok(()),
            _ => {}
        }
        tell(error);
        Ok(())
    }
}
