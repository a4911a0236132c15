//! `fabricast sub` and `fabricast tap`.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use clap::Args;
use fabricast::{
    Batch, Broker, Message, Name, RecvError, Sample, Subscriber, SubscriberOptions, block_for,
};

use crate::{AFTER_A_GAP, folder, progress, signals, tell};

/// How much a tap shows of a raw message.
const PREVIEW: usize = 200;

#[derive(Args)]
pub struct Selection {
    /// A topic, in which * stands for any one word and a last > for the rest: 'logs.>'
    pattern: String,
    /// Exit after this many messages, counting those in gaps
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Never hold a publisher back; report what was missed
    #[arg(long)]
    skip: bool,
    /// Start with what the publishers have kept
    #[arg(long)]
    history: bool,
    /// Share the messages with the other subscribers that give this name
    #[arg(long, value_name = "NAME", conflicts_with_all = ["skip", "history"])]
    queue: Option<String>,
    /// Save each message as a file in this folder, and print its path
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form<'a> {
    Lines,
    Files(&'a Path),
    Tap,
}

struct Printer<W> {
    output: W,
    wanted: u64,
    seen: u64,
    had_gap: bool,
}

pub fn run(broker: &Broker, options: &Options) -> Result<ExitCode> {
    let Options { selection, skip, history, queue, output } = options;
    if let Some(path) = output {
        folder::prepare(path).with_context(|| format!("cannot save files in {path:?}"))?;
    }
    let terms = queue.iter().fold(SubscriberOptions::new(), SubscriberOptions::queue);
    let terms = if *skip { terms.skipping() } else { terms };
    let subscriber = broker
        .subscribe_with(&selection.pattern, if *history { terms.history() } else { terms })?;
    print(subscriber, selection, output.as_deref().map_or(Form::Lines, Form::Files))
}

pub fn tap(broker: &Broker, selection: &Selection) -> Result<ExitCode> {
    print(broker.tap(&selection.pattern)?, selection, Form::Tap)
}

fn print(
    mut subscriber: Subscriber<[u8]>,
    options: &Selection,
    form: Form<'_>,
) -> Result<ExitCode> {
    // Standard output's own buffer would search all that is written for a line's end.
    let output =
        std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned().map(std::fs::File::from);
    let output = BufWriter::with_capacity(64 << 10, output.context("standard output is closed")?);
    let mut printer =
        Printer { output, wanted: options.count.unwrap_or(u64::MAX), seen: 0, had_gap: false };
    match printer.print_all(&mut subscriber, form) {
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
    Ok(if printer.had_gap && form != Form::Tap { AFTER_A_GAP.into() } else { status })
}

impl<W: Write> Printer<W> {
    fn print_all(&mut self, subscriber: &mut Subscriber<[u8]>, form: Form<'_>) -> Result<()> {
        while self.seen < self.wanted {
            let received = match form {
                Form::Lines => self.print_batch(subscriber)?,
                Form::Files(folder) => {
                    self.print_sample(subscriber, |it, output| save(folder, it, output))?
                }
                Form::Tap => self.print_sample(subscriber, describe)?,
            };
            match received {
                Ok(()) => {}
                Err(RecvError::Stopped) if signals::status().is_some() => break,
                Err(error @ RecvError::Stopped) => return Err(error.into()),
                // Nothing would ever come. Otherwise it is one stray publisher, and is told as an event.
                Err(RecvError::Mismatch(mismatch))
                    if self.seen == 0 && *mismatch.topic == **subscriber.pattern() =>
                {
                    anyhow::bail!("{mismatch}, or look with `fabricast tap`");
                }
                Err(RecvError::Mismatch(_)) => {}
                Err(error) => self.report(error)?,
            }
        }
        Ok(self.output.flush()?)
    }

    fn print_batch(&mut self, subscriber: &mut Subscriber<[u8]>) -> Result<Result<(), RecvError>> {
        let received = match subscriber.try_recv_batch().transpose() {
            Some(received) => received,
            None => {
                self.output.flush()?;
                subscriber.recv_batch_blocking()
            }
        };
        received.map_or_else(|error| Ok(Err(error)), |batch| self.print(batch).map(Ok))
    }

    fn print_sample(
        &mut self,
        subscriber: &mut Subscriber<[u8]>,
        print: impl FnOnce(&Sample<[u8]>, &mut W) -> io::Result<()>,
    ) -> io::Result<Result<(), RecvError>> {
        let (mut received, mut bar) = (subscriber.try_recv().transpose(), None);
        let received = loop {
            if let Some(received) = received {
                break received;
            } else if let Some((have, size)) = subscriber.arriving() {
                bar.get_or_insert_with(|| progress::bar(size as u64)).set_position(have as u64);
            }
            self.output.flush()?;
            received = block_for(progress::REDRAW, subscriber.recv());
        };
        drop(bar);
        self.seen += u64::from(received.is_ok());
        received
            .map_or_else(|error| Ok(Err(error)), |sample| print(&sample, &mut self.output).map(Ok))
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
        if let RecvError::Gap(gap) = &error {
            self.had_gap = true;
            self.seen = self.seen.saturating_add(gap.sequences.end - gap.sequences.start);
        }
        tell(error);
        Ok(())
    }
}

fn save(folder: &Path, sample: &Sample<[u8]>, output: &mut impl Write) -> io::Result<()> {
    output.write_all(folder::save(folder, sample)?.as_os_str().as_bytes())?;
    output.write_all(b"\n")?;
    output.flush()
}

/// Columns between tabs. What the publisher chose freely is escaped.
fn describe(sample: &Sample<[u8]>, output: &mut impl Write) -> io::Result<()> {
    static RAW: LazyLock<Name> = LazyLock::new(|| <[u8]>::tag().name);
    let (origin, sequence, len) = (sample.origin(), sample.sequence(), sample.len());
    write!(output, "{}\t{}\t{sequence}\t{}\t{len} B", origin.topic, origin.node, origin.type_name)?;
    if !sample.key().is_empty() {
        write!(output, "\tkey {:?}", String::from_utf8_lossy(sample.key()))?;
    }
    if origin.type_name == *RAW {
        let more = if len > PREVIEW { "..." } else { "" };
        write!(output, "\t{:?}{more}", String::from_utf8_lossy(&sample[..len.min(PREVIEW)]))?;
    }
    writeln!(output)
}
