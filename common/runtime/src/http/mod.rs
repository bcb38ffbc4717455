//! HTTP ports, with limits on what any client can make them spend.

mod door;

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    body::HttpBody,
    extract::{DefaultBodyLimit, Request},
    http::{HeaderValue, StatusCode, header::CONNECTION},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::get,
};
use axum_server::{
    Handle,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use hyper_util::rt::TokioTimer;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use self::door::Door;

const MAX_HEADERS: usize = 32 << 10;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Only a few bodies above this size are read at once.
const LARGE_BODY: u64 = 128 << 10;
const LARGE_BODIES: usize = 4;
/// How long a port that is closing tells its clients so, before it stops listening.
const NOTICE: Duration = Duration::from_secs(2);

/// What a port allows.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The bytes of a request's body.
    pub body: usize,
    /// The time from a request's headers to its answer.
    pub answer: Duration,
    /// The time that a connection gets to send each request's headers.
    pub idle: Duration,
    /// The connections from one address. All addresses together get four times as many. Past either
    /// bound, an old connection is closed for each new one.
    pub connections: usize,
}

impl Limits {
    /// For health and metrics.
    pub const STATUS: Self = Self {
        body: 0,
        answer: Duration::from_secs(10),
        idle: Duration::from_secs(10),
        connections: 32,
    };
}

/// `/livez`, and `/readyz` by the given test.
pub fn health(is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static) -> Router {
    let readiness = async move || {
        if is_ready() {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    Router::new()
        .route("/livez", get(async || ()))
        .route("/readyz", get(readiness))
}

/// A port that is listening.
pub struct Server {
    server: axum_server::Server<SocketAddr, Door>,
    limits: Limits,
}

impl Server {
    /// Starts to listen.
    pub fn open(address: SocketAddr, limits: Limits) -> Result<Self> {
        // Some runtimes allow 1,024 descriptors, which one full port would take from all the others.
        let files = getrlimit(Resource::Nofile);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: files.maximum,
                ..files
            },
        )
        .context("cannot raise the limit on open files")?;
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let server = axum_server::from_tcp(listener)?.acceptor(Door::new(limits.connections));
        let mut server = server.http1_only().first_request_timeout(limits.idle);
        let mut http = server.http_builder().http1();
        http.timer(TokioTimer::new())
            .header_read_timeout(limits.idle)
            .max_buf_size(MAX_HEADERS);
        Ok(Self { server, limits })
    }

    /// Serves until it is dropped.
    pub async fn serve(self, routes: Router) -> Result<()> {
        Ok(self
            .server
            .serve(bounded(routes, self.limits).into_make_service())
            .await?)
    }

    /// Serves until `stop`, and then closes without cutting a request short.
    pub async fn serve_tls(
        self,
        routes: Router,
        tls: RustlsConfig,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let (set_closing, closing) = watch::channel(false);
        // A client may be sending on an idle connection just as it is closed, so busy ones are
        // first told to go elsewhere.
        let give_notice = from_fn(move |request: Request, next: Next| {
            let closing = closing.clone();
            async move {
                let mut response = next.run(request).await;
                if *closing.borrow() {
                    response
                        .headers_mut()
                        .insert(CONNECTION, HeaderValue::from_static("close"));
                }
                response
            }
        });
        let (handle, routes) = (
            Handle::new(),
            bounded(routes, self.limits).layer(give_notice),
        );
        let close = async {
            stop.await;
            set_closing.send_replace(true);
            sleep(NOTICE).await;
            handle.graceful_shutdown(Some(self.limits.answer));
            std::future::pending().await
        };
        let secure = |door| {
            RustlsAcceptor::new(tls)
                .handshake_timeout(HANDSHAKE)
                .acceptor(door)
        };
        let server = self.server.map(secure).handle(handle.clone());
        tokio::select! {
            result = server.serve(routes.into_make_service()) => Ok(result?),
            never = close => never,
        }
    }
}

fn bounded(routes: Router, limits: Limits) -> Router {
    let large = Arc::new(Semaphore::new(LARGE_BODIES));
    let layer = from_fn(move |request, next| answer(request, next, limits, large.clone()));
    routes
        .layer(DefaultBodyLimit::max(limits.body))
        .layer(layer)
}

async fn answer(request: Request, next: Next, limits: Limits, large: Arc<Semaphore>) -> Response {
    // The server's buffer bounds them too, but only roughly.
    let headers = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len());
    if headers.sum::<usize>() > MAX_HEADERS {
        return StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE.into_response();
    }
    let size = request.body().size_hint();
    if size.lower() > limits.body as u64 {
        return StatusCode::PAYLOAD_TOO_LARGE.into_response();
    }
    let answer = async {
        let is_small = size.upper().is_some_and(|size| size <= LARGE_BODY);
        let _turn = if is_small {
            None
        } else {
            large.acquire().await.ok()
        };
        next.run(request).await
    };
    let answered = timeout(limits.answer, answer).await;
    answered.unwrap_or_else(|_| StatusCode::REQUEST_TIMEOUT.into_response())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use tokio::net::TcpSocket;

    use super::*;

    async fn connect(to: SocketAddr, from: u8) -> std::net::TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, from], 0).into()).unwrap();
        let stream = socket.connect(to).await.unwrap().into_std().unwrap();
        stream.set_nonblocking(false).unwrap();
        stream
    }

    fn is_answered(mut stream: &std::net::TcpStream) -> bool {
        let mut answer = [0; 1024];
        let asked = stream.write_all(b"GET /livez HTTP/1.1\r\n\r\n");
        asked.and_then(|()| stream.read(&mut answer)).is_ok() && answer.starts_with(b"HTTP/1.1 200")
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn idle_connections_are_bounded_and_shut_nobody_out() {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let limits = Limits {
            connections: 4,
            idle: Duration::from_secs(600),
            ..Limits::STATUS
        };
        tokio::spawn(
            Server::open(address, limits)
                .unwrap()
                .serve(health(|| true)),
        );
        let modest = connect(address, 2).await;
        assert!(is_answered(&modest));

        let mut idle = Vec::new();
        for client in (3..9).flat_map(|client| [client; 6]) {
            let connection = connect(address, client).await;
            assert!(is_answered(&connection), "client {client} was shut out");
            idle.push(connection);
        }
        assert!(is_answered(&modest));
        assert_eq!(
            idle.iter()
                .filter(|connection| is_answered(connection))
                .count(),
            15
        );
    }
}
