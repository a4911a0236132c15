//! `fabricast request` and `fabricast reply`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use fabricast::{Broker, RecvError, SubscriberOptions};

use crate::{output, signals, tell};

#[derive(Args)]
pub struct Request {
    /// Words joined by dots, such as services.echo
    topic: String,
    /// The request
    text: OsString,
    /// How long to wait for replies
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print the reply of every responder, and fail if one is missing
    #[arg(long)]
    all: bool,
}

#[derive(Args)]
pub struct Reply {
    /// A topic, in which * stands for any one word and a last > for the rest
    pattern: String,
    /// Share the requests with the other responders that give this name
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
}

pub fn request(broker: &Broker, options: &Request) -> Result<ExitCode> {
    let requester = broker.requester::<[u8], [u8]>(&options.topic)?;
    if options.all {
        broker.discovered_blocking();
    }
    let mut replies = requester.gather_blocking(options.text.as_bytes(), options.timeout)?;
    while let Some(reply) = replies.recv_blocking()? {
        if !output::write(&[&reply, &b"\n"[..]].concat())? || !options.all {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn reply(broker: &Broker, options: &Reply) -> Result<ExitCode> {
    let terms = options.queue.iter().fold(SubscriberOptions::new(), SubscriberOptions::queue);
    let mut responder = broker.responder_with::<[u8], [u8]>(&options.pattern, terms)?;
    loop {
        match responder.recv_blocking() {
            Ok(request) => responder.reply_blocking(&request, &request)?,
            Err(RecvError::Stopped) if signals::status().is_some() => return Ok(ExitCode::SUCCESS),
            Err(error @ RecvError::Stopped) => return Err(error.into()),
            // It is told as an event.
            Err(RecvError::Mismatch(_)) => {}
            Err(error) => tell(error),
        }
    }
}
