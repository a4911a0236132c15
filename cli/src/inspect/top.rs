//! `fabricast top`: surveys on one thread, and keys on another.

use std::io::{IsTerminal, stdout};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use fabricast::{Config, Observer};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use super::Selection;
use super::overview::{Overview, Surveyor};
use super::screen::Screen;
use crate::output::line;
use crate::signals::Interruption;

const KEY_TIME: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(
    after_help = "Keys: q quits; arrows, Page Up, Page Down, Home and End scroll; Tab picks the \
    list to scroll; s sorts topics by name or by trouble and rate.\nWith --json it prints a line for each refresh."
)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Between two refreshes
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|it| *it >= Duration::from_millis(100));
    time.ok_or("it must be a time of 100ms or more, such as 2s")
}

pub fn run(config: Config, Options { selection, interval }: Options) -> Result<()> {
    let Selection { pattern, format } = selection;
    ensure!(
        format.json || stdout().is_terminal(),
        "top needs a terminal; use --json, `nodes` or `topics`"
    );
    let interruption = Interruption::catch()?;
    let mut surveyor = Surveyor::of_topics(Observer::start(config)?, pattern);
    let ((sender, overviews), (_running, ended)) = (mpsc::sync_channel(1), mpsc::channel::<()>());
    std::thread::spawn(move || {
        while sender.send(surveyor.look()).is_ok()
            && ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout)
        {}
    });
    if format.json {
        while !interruption.has_come() {
            if let Ok(overview) = overviews.recv_timeout(KEY_TIME)
                && !line(serde_json::to_string(&overview?)?)?
            {
                break;
            }
        }
        return Ok(());
    }
    let shown = show(&mut ratatui::try_init()?, &overviews, &interruption);
    // It fails if the terminal has gone.
    let _ = ratatui::try_restore();
    shown
}

fn show(
    terminal: &mut DefaultTerminal,
    overviews: &Receiver<Result<Overview>>,
    interruption: &Interruption,
) -> Result<()> {
    let (mut screen, mut has_changed) = (Screen::default(), true);
    while !interruption.has_come() {
        if let Ok(overview) = overviews.try_recv() {
            screen.set(overview?);
            has_changed = true;
        }
        if has_changed {
            terminal.draw(|frame| screen.draw(frame))?;
        }
        has_changed = event::poll(KEY_TIME)?;
        if has_changed && let Event::Key(key) = event::read()? {
            match (key.code, key.modifiers) {
                (KeyCode::Char('q') | KeyCode::Esc, _)
                | (KeyCode::Char('c'), KeyModifiers::CONTROL) => break,
                (code, _) => screen.press(code),
            }
        }
    }
    Ok(())
}
