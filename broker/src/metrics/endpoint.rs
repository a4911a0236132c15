//! `/metrics` and `/ready` over HTTP, on a thread of their own.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fabricast_actors::Hub;
use fabricast_wire::Surveyed;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header, http};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::exposition;
use crate::{Error, NodeReport, Section};

/// Past this the oldest is closed, so that idle ones cannot keep a probe out.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST: usize = 16 << 10;
/// A broker that takes longer is stuck, or is inline and not polled.
const ANSWER_TIME: Duration = Duration::from_secs(3);

pub struct Endpoint(mpsc::Sender<Arc<Hub>>);

impl Endpoint {
    pub fn open(address: SocketAddr) -> Result<Self, Error> {
        let (sender, hubs) = mpsc::channel();
        let start = || -> io::Result<_> {
            let listener = std::net::TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let listener = (runtime.enter(), TcpListener::from_std(listener)?).1;
            std::thread::Builder::new().name("fabricast-http".into()).spawn(move || {
                let Ok(hub): Result<Arc<Hub>, _> = hubs.recv() else { return };
                runtime.block_on(futures_lite::future::or(hub.stopped(), accept(listener, hub)));
            })
        };
        start().map(|_| Self(sender)).map_err(|cause| Error::Metrics { address, cause })
    }

    /// Until the broker stops.
    pub fn serve(self, hub: Arc<Hub>) {
        // The thread waits for nothing else.
        let _ = self.0.send(hub);
    }
}

struct Site {
    hub: Arc<Hub>,
    /// The broker writes one long report at a time, however many ask.
    scraping: Mutex<()>,
}

async fn accept(listener: TcpListener, hub: Arc<Hub>) {
    let site = Arc::new(Site { hub, scraping: Mutex::new(()) });
    let mut open = Vec::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            open.remove(0).abort();
        }
        open.push(
            tokio::spawn(timeout(CONNECTION_TIME, site.clone().converse(stream))).abort_handle(),
        );
    }
}

impl Site {
    async fn converse(self: Arc<Self>, stream: TcpStream) -> hyper::Result<()> {
        let service = service_fn(|request| self.respond(request));
        let mut http = http1::Builder::new();
        http.keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST)
            .serve_connection(TokioIo::new(stream), service)
            .await
    }

    async fn respond<B>(&self, request: Request<B>) -> http::Result<Response<String>> {
        let answer = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => self.metrics().await,
            (&Method::GET | &Method::HEAD, "/ready") => self.readiness().await,
            _ => Some((StatusCode::NOT_FOUND, "get /metrics or /ready\n".into())),
        };
        let (status, text) = answer
            .unwrap_or((StatusCode::SERVICE_UNAVAILABLE, "the broker does not answer\n".into()));
        Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
            .body(text)
    }

    async fn report(&self, sections: &[Section]) -> Option<NodeReport> {
        timeout(ANSWER_TIME, self.hub.survey(Surveyed::Itself, sections)).await.ok()?.ok()?.pop()
    }

    async fn metrics(&self) -> Option<(StatusCode, String)> {
        let _turn = self.scraping.lock().await;
        let report = self.report(&[Section::Summary, Section::Peers, Section::Publishers]).await?;
        let page = exposition::of(&self.hub.settings.cluster, report);
        Some(page.map_or_else(
            |error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
            |page| (StatusCode::OK, page),
        ))
    }

    async fn readiness(&self) -> Option<(StatusCode, String)> {
        let health = self.report(&[Section::Summary]).await?.health;
        let status =
            if health.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        Some((status, format!("{}\n", health.status)))
    }
}
