//! A server for plain HTTP or TLS.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::Request,
    http::{HeaderValue, header::CONNECTION},
    middleware::{Next, from_fn},
};
use axum_server::{
    Handle,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use hyper_util::rt::TokioTimer;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{sync::watch, time::sleep};

use super::{
    connection_limit::ConnectionLimiter,
    limits::{Limits, MAX_HEADER_BYTES, limit_requests},
    listener::listen,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server that is shutting down sends `Connection: close` before it stops listening.
const DRAIN_PERIOD: Duration = Duration::from_secs(2);

/// An HTTP server whose port is open.
pub struct Server {
    server: axum_server::Server<SocketAddr, ConnectionLimiter>,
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
        let listener = listen(address).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let server =
            axum_server::from_tcp(listener)?.acceptor(ConnectionLimiter::new(limits.connections));
        let mut server = server.http1_only().first_request_timeout(limits.idle);
        let mut http = server.http_builder().http1();
        http.timer(TokioTimer::new())
            .header_read_timeout(limits.idle)
            .max_buf_size(MAX_HEADER_BYTES);
        Ok(Self { server, limits })
    }

    /// Serves until it is dropped.
    pub async fn serve(self, routes: Router) -> Result<()> {
        let routes = limit_requests(routes, self.limits);
        Ok(self.server.serve(routes.into_make_service()).await?)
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
        let ask_to_close = from_fn(move |request: Request, next: Next| {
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
        let routes = limit_requests(routes, self.limits).layer(ask_to_close);
        let handle = Handle::new();
        let close = async {
            stop.await;
            set_closing.send_replace(true);
            sleep(DRAIN_PERIOD).await;
            handle.graceful_shutdown(Some(self.limits.answer));
            std::future::pending().await
        };
        let secure = |limiter| {
            RustlsAcceptor::new(tls)
                .handshake_timeout(HANDSHAKE_TIMEOUT)
                .acceptor(limiter)
        };
        let server = self.server.map(secure).handle(handle.clone());
        tokio::select! {
            result = server.serve(routes.into_make_service()) => Ok(result?),
            never = close => never,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net::TcpListener,
    };

    use axum::{body::Bytes, routing::post};
    use tokio::net::TcpSocket;

    use super::*;
    use crate::http::health::health;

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

    #[tokio::test(flavor = "multi_thread")]
    async fn a_body_that_is_too_large_or_too_slow_is_refused() {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let limits = Limits {
            body: 4,
            answer: Duration::from_secs(1),
            ..Limits::STATUS
        };
        let routes = Router::new().route("/", post(async |body: Bytes| body));
        tokio::spawn(Server::open(address, limits).unwrap().serve(routes));
        for (request, status) in [
            ("Content-Length: 4\r\n\r\nabcd", "200"),
            ("Content-Length: 5\r\n\r\n", "413"),
            ("Transfer-Encoding: chunked\r\n\r\n5\r\nabcde\r\n", "413"),
            ("Content-Length: 4\r\n\r\nab", "408"),
        ] {
            let mut stream = connect(address, 1).await;
            let whole = format!("POST / HTTP/1.1\r\n{request}");
            stream.write_all(whole.as_bytes()).unwrap();
            let mut response = [0; 12];
            stream.read_exact(&mut response).unwrap();
            assert_eq!(&response[9..], status.as_bytes(), "{request:?}");
        }
    }
}
