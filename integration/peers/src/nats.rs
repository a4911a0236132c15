//! Core NATS, through a server on the host that all the others talk to.

use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use async_nats::{Client, ConnectOptions, Message, Subject, Subscriber};
use bytes::Bytes;
use fabricast_workload::{Seat, Stamp, Transport};
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;

use crate::meeting::wait_for;
use crate::{Meeting, Topic, leads};

const PORT: u16 = 4222;
/// The client drops what does not fit in a subscription. Room is allocated as it is used.
const SUBSCRIPTION_MESSAGES: usize = 1 << 24;

pub struct Nats {
    client: Client,
    subject: Option<Subject>,
    subscriber: Option<Subscriber>,
    prepared: Vec<u8>,
    unsent: Vec<Bytes>,
    /// Whether a ping sends requests, and the reply to the last.
    asks: bool,
    reply: Option<Message>,
    /// On this thread alone, so that no message has to cross to another.
    runtime: Runtime,
    meeting: Meeting,
    _server: Option<Server>,
}

impl Nats {
    pub fn connect(seat: &Seat) -> Result<Self> {
        let (meeting, role) = (Meeting::join(seat)?, seat.plan.role);
        let serves = if leads(role) { meeting.alike == 1 } else { seat.others.len() > 1 };
        let serves = serves && seat.plan.index == 0;
        let server = serves.then(|| Server::start(seat.address)).transpose()?;
        let host = if serves { seat.address } else { seat.others[0] };

        let runtime = Builder::new_current_thread().enable_all().build()?;
        let client = wait_for("nats-server", || {
            let options = ConnectOptions::new()
                .subscription_capacity(SUBSCRIPTION_MESSAGES)
                .skip_subject_validation(true)
                .ignore_discovered_servers();
            Ok(runtime.block_on(options.connect(format!("{host}:{PORT}"))).ok())
        })?;
        let subscriber =
            Topic::received_by(role).map(|it| runtime.block_on(subscribe(&client, it)));
        let subscriber = subscriber.transpose()?;
        meeting.gather()?;

        let subject = Topic::sent_by(role).map(|topic| Subject::from_static(topic.name()));
        let (prepared, unsent) = (vec![1; seat.plan.size], Vec::new());
        Ok(Self {
            client,
            subject,
            subscriber,
            prepared,
            unsent,
            asks: seat.system.ends_with("requests") && leads(role),
            reply: None,
            runtime,
            meeting,
            _server: server,
        })
    }
}

async fn subscribe(client: &Client, topic: Topic) -> Result<Subscriber> {
    let subscriber = client.subscribe(topic.name()).await?;
    // The server works in order, so a message to ourselves shows that it has the subscription.
    let inbox = client.new_inbox();
    let mut ourselves = client.subscribe(inbox.clone()).await?;
    client.publish(inbox, Bytes::new()).await?;
    ourselves.next().await.context("the connection has closed")?;
    Ok(subscriber)
}

impl Transport for Nats {
    /// Waits for the flush, so that the runtime is entered once for a burst.
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        stamp.write(&mut self.prepared);
        self.unsent.push(Bytes::copy_from_slice(&self.prepared));
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let subject = self.subject.as_ref().context("this role does not send")?;
        self.runtime.block_on(async {
            for payload in self.unsent.drain(..) {
                if self.asks {
                    self.reply = Some(self.client.request(subject.clone(), payload).await?);
                    return Ok(());
                }
                self.client.publish(subject.clone(), payload).await?;
            }
            Ok(self.client.flush().await?)
        })
    }

    fn receive(&mut self, may_wait: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        let subscriber = self.subscriber.as_mut().context("this role does not receive")?;
        let mut take = |message: Option<Message>| {
            let Message { payload, reply, .. } = message.context("the connection has closed")?;
            if reply.is_some() {
                self.subject = reply;
            }
            each(Stamp::read(&payload), payload.len());
            anyhow::Ok(())
        };
        if self.asks {
            take(self.reply.take())?;
        } else if may_wait {
            take(self.runtime.block_on(subscriber.next()))?;
        } else {
            // The caller spins, and the server needs its core.
            std::thread::yield_now();
            // One turn finds that the socket is ready, and the next reads it.
            self.runtime.block_on(yield_now().then(|()| yield_now()));
        }
        while let Some(message) = subscriber.next().now_or_never() {
            take(message)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.meeting.gather()
    }
}

struct Server(Child);

impl Server {
    fn start(address: Ipv4Addr) -> Result<Self> {
        let mut command = Command::new("nats-server");
        command.args(["--config", "/dev/stdin"]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: prctl is safe between fork and exec. It ends the server if we are killed.
        unsafe {
            command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            })
        };
        let mut server = Self(command.spawn().context("cannot start nats-server from PATH")?);
        // Beyond these limits the server would drop a slow consumer.
        let limits = "max_payload: 8MB\nmax_pending: 256MB\nwrite_deadline: \"60s\"";
        let mut config = server.0.stdin.take().context("nats-server has no input")?;
        writeln!(config, "listen: \"{address}:{PORT}\"\n{limits}")?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
