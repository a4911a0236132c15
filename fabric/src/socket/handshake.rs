//! Connect, accept and reject with private data, over TCP.
//!
//! Each side sends one greeting of fixed size: a kind, then the private data.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, spawn_local};

use super::device::Sockets;
use super::link::TcpLink;
use crate::error::Doing;
use crate::ids::{IdEntry, IdState, PortSpace};
use crate::{EventKind, Fault, Link, Listener, MAX_PRIVATE_DATA, Request, Result, Token};

const REQUEST: u8 = b'Q';
const ACCEPT: u8 = b'A';
const REJECT: u8 = b'R';

const BACKLOG: u32 = 1024;
/// Connections that have not yet greeted. Past this the oldest is closed, so idle ones keep nobody out.
const MAX_HALF_OPEN: usize = 128;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

type Greeting = [u8; 1 + MAX_PRIVATE_DATA];

fn greeting(kind: u8, private_data: &[u8]) -> Greeting {
    let mut greeting = [0; 1 + MAX_PRIVATE_DATA];
    greeting[0] = kind;
    greeting[1..].iter_mut().zip(private_data).for_each(|(to, from)| *to = *from);
    greeting
}

async fn read_greeting(stream: &mut TcpStream) -> io::Result<Greeting> {
    let mut greeting = [0; 1 + MAX_PRIVATE_DATA];
    stream.read_exact(&mut greeting).await?;
    Ok(greeting)
}

/// A task that ends with its owner.
pub struct Task(AbortHandle);

impl Task {
    fn spawn(work: impl Future<Output = ()> + 'static) -> Self {
        Self(spawn_local(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn bound_socket(sockets: &Sockets, port: u16) -> io::Result<TcpSocket> {
    let address = SocketAddr::new(sockets.address, port);
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    sockets.set_traffic_class((&socket).into())?;
    socket.bind(address)?;
    Ok(socket)
}

pub fn connect(
    sockets: &Rc<Sockets>,
    token: Token,
    to: SocketAddr,
    private_data: &[u8],
) -> Result<Rc<dyn Link>> {
    let socket = bound_socket(sockets, 0).doing("open a TCP socket")?;
    let request = greeting(REQUEST, private_data);
    let link = TcpLink::new(sockets, token);
    link.entry.update(|id| id.destination = Some(to));
    let (weak_link, events) = (Rc::downgrade(&link), sockets.events.clone());
    let exchange = async move {
        let mut stream = socket.connect(to).await?;
        stream.write_all(&request).await?;
        let [kind, private_data @ ..] = read_greeting(&mut stream).await?;
        let private_data = private_data.to_vec();
        Ok(match (kind, weak_link.upgrade()) {
            (ACCEPT, Some(link)) => {
                link.attach(stream.into_std()?).map_err(io::Error::other)?;
                EventKind::Established { private_data }
            }
            (REJECT, _) => EventKind::Rejected { private_data },
            _ => EventKind::Fault(Fault::ConnectError),
        })
    };
    link.keep(Task::spawn(async move {
        let outcome = exchange.await.unwrap_or_else(|error: io::Error| match error.kind() {
            io::ErrorKind::ConnectionRefused => EventKind::Rejected { private_data: Vec::new() },
            _ => EventKind::Fault(Fault::Unreachable),
        });
        events.raise(token, outcome);
    }));
    Ok(link)
}

type Requests = Rc<RefCell<VecDeque<TcpRequest>>>;

struct TcpAcceptor {
    address: SocketAddr,
    requests: Requests,
    /// The task only borrows the socket, so that the port is free as soon as this is dropped.
    _socket: Rc<TcpListener>,
    _task: Task,
    _entry: IdEntry,
}

pub fn listen(sockets: &Rc<Sockets>, token: Token, port: u16) -> Result<Box<dyn Listener>> {
    let address = SocketAddr::new(sockets.address, port);
    let socket = bound_socket(sockets, port).and_then(|socket| socket.listen(BACKLOG));
    let socket = Rc::new(socket.listening_on(address)?);
    let address = socket.local_addr().listening_on(address)?;
    let requests = Requests::default();
    let entry = sockets.ids.enter(token, PortSpace::Tcp, IdState::Listen);
    entry.update(|id| id.source = Some(address));

    let (listener, sockets, queue) = (Rc::downgrade(&socket), sockets.clone(), requests.clone());
    let task = Task::spawn(async move {
        let mut half_open = Vec::<Task>::new();
        loop {
            let accepted = std::future::poll_fn(|cx| match listener.upgrade() {
                Some(listener) => listener.poll_accept(cx),
                None => std::task::Poll::Pending,
            });
            let Ok((stream, _)) = accepted.await else {
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                continue;
            };
            half_open.retain(|task| !task.0.is_finished());
            half_open.drain(..half_open.len().saturating_sub(MAX_HALF_OPEN - 1));
            half_open.push(Task::spawn(await_request(
                stream,
                sockets.clone(),
                token,
                queue.clone(),
            )));
            // It gets to read what has come before others push it out.
            tokio::task::yield_now().await;
        }
    });
    Ok(Box::new(TcpAcceptor { address, requests, _socket: socket, _task: task, _entry: entry }))
}

async fn await_request(mut stream: TcpStream, sockets: Rc<Sockets>, token: Token, queue: Requests) {
    let greeting = tokio::time::timeout(GREETING_TIMEOUT, read_greeting(&mut stream)).await;
    if let (Ok(Ok([REQUEST, private_data @ ..])), Ok(stream)) = (greeting, stream.into_std()) {
        sockets.events.raise(token, EventKind::ConnectRequest);
        queue.borrow_mut().push_back(TcpRequest { sockets, stream, private_data });
    }
}

impl Listener for TcpAcceptor {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn take_request(&self) -> Option<Box<dyn Request>> {
        Some(Box::new(self.requests.borrow_mut().pop_front()?))
    }
}

/// A greeting always fits the empty buffer of a new connection, so answering cannot block.
struct TcpRequest {
    sockets: Rc<Sockets>,
    stream: std::net::TcpStream,
    private_data: [u8; MAX_PRIVATE_DATA],
}

impl Request for TcpRequest {
    fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    fn accept(mut self: Box<Self>, token: Token, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        self.stream.write_all(&greeting(ACCEPT, private_data)).doing("accept a connection")?;
        let link = TcpLink::new(&self.sockets, token);
        link.attach(self.stream)?;
        Ok(link)
    }

    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        // A peer that has gone needs no reason.
        let _ = self.stream.write_all(&greeting(REJECT, private_data));
    }
}
