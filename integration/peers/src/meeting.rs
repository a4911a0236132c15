//! Lets the processes of a run wait for each other, over TCP, before and after they measure.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fabricast_workload::Seat;

use crate::leads;

const PORT: u16 = 7000;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Meeting {
    /// One for each process of the opposite role.
    streams: Vec<TcpStream>,
    /// How many processes have this one's role, which a seat does not say.
    pub alike: usize,
    /// The process id of the first sink or echo.
    pub first_receiver: u32,
}

impl Meeting {
    pub fn join(seat: &Seat) -> Result<Self> {
        let leads = leads(seat.plan.role);
        let mut streams = Vec::new();
        if leads {
            for &host in &seat.others {
                let connect =
                    || Ok(TcpStream::connect_timeout(&(host, PORT).into(), PATIENCE).ok());
                streams.push(wait_for("the other processes", connect)?);
            }
        } else {
            let listener = TcpListener::bind((seat.address, PORT))?;
            listener.set_nonblocking(true)?;
            for _ in &seat.others {
                streams.push(wait_for("the other processes", || Ok(listener.accept().ok()))?.0);
            }
        }
        for stream in &streams {
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
        }
        let mut meeting = Self { streams, alike: 0, first_receiver: 0 };
        meeting.alike = meeting.swap(seat.others.len() as u32, &mut nap)? as usize;
        // The leading side hears it first, and passes it on to the other receivers.
        let heard = meeting.swap(std::process::id(), &mut nap)?;
        let passed_on = meeting.swap(heard, &mut nap)?;
        meeting.first_receiver = if leads { heard } else { passed_on };
        Ok(meeting)
    }

    /// Returns once every process of the run has come this far.
    pub fn gather(&self) -> Result<()> {
        self.gather_while(nap)
    }

    /// The same, for a system that needs work from this thread in the meantime.
    pub fn gather_while(&self, mut work: impl FnMut() -> Result<()>) -> Result<()> {
        // The second round brings word of those who share our role.
        (0..2).try_for_each(|_| self.swap(0, &mut work).map(drop))
    }

    /// Tells each process of the opposite role a word, hears one from each, and gives the first's.
    fn swap(&self, word: u32, work: &mut impl FnMut() -> Result<()>) -> Result<u32> {
        for mut stream in &self.streams {
            stream.write_all(&word.to_le_bytes())?;
        }
        let mut first = None;
        for mut stream in &self.streams {
            let (mut bytes, mut filled) = ([0; 4], 0);
            while filled < bytes.len() {
                match stream.read(&mut bytes[filled..]) {
                    Ok(0) => bail!("another process of the run has ended"),
                    Ok(count) => filled += count,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => work()?,
                    Err(error) => return Err(error).context("lost another process of the run"),
                }
            }
            first.get_or_insert(u32::from_le_bytes(bytes));
        }
        first.context("no process has the opposite role")
    }
}

/// Tries until there is an answer.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(answer) = attempt()? {
            return Ok(answer);
        }
        ensure!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        nap()?;
    }
}

pub fn nap() -> Result<()> {
    sleep(Duration::from_micros(500));
    Ok(())
}
