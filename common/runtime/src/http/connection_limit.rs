//! Limits a server's open connections, so that no set of clients can lock another out.
//!
//! A new connection is never refused, since it may be the kubelet's probe. The oldest connection of
//! the address that has the most is closed to make room for it.

use std::{
    collections::{BTreeMap, HashMap},
    future::{Ready, ready},
    io,
    net::{self, IpAddr, Shutdown},
    os::fd::AsFd,
    sync::Arc,
};

use axum::{Extension, middleware::AddExtension};
use axum_server::accept::Accept;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tower_layer::Layer;

/// All addresses together may have this many times the connections of one address.
const TOTAL_FACTOR: usize = 4;

/// Accepts every connection, and closes an old one when that passes a limit.
#[derive(Clone)]
pub struct ConnectionLimiter {
    per_address: usize,
    open: Arc<Mutex<Connections>>,
}

#[derive(Default)]
struct Connections {
    /// A duplicate of each socket, through which it can be shut down. The keys are the client's
    /// address and the order of arrival.
    by_address: HashMap<IpAddr, BTreeMap<u64, net::TcpStream>>,
    accepted: u64,
}

/// One connection's place in the count. It lasts as long as the connection's service.
pub struct Permit {
    open: Arc<Mutex<Connections>>,
    address: IpAddr,
    number: u64,
}

impl ConnectionLimiter {
    pub fn new(per_address: usize) -> Self {
        Self {
            per_address,
            open: Arc::default(),
        }
    }

    fn admit(&self, stream: &TcpStream) -> io::Result<Permit> {
        let address = stream.peer_addr()?.ip();
        let handle = stream.as_fd().try_clone_to_owned()?.into();
        let mut open = self.open.lock();
        let own = open.by_address.get(&address).map_or(0, BTreeMap::len);
        let total: usize = open.by_address.values().map(BTreeMap::len).sum();
        if own >= self.per_address || total >= TOTAL_FACTOR * self.per_address {
            open.close_one(address);
        }
        open.accepted += 1;
        let number = open.accepted;
        open.by_address
            .entry(address)
            .or_default()
            .insert(number, handle);
        Ok(Permit {
            open: self.open.clone(),
            address,
            number,
        })
    }
}

impl Connections {
    /// Closes the oldest connection of the address that has the most. If several addresses tie, that
    /// of the new connection is chosen, or else the one with the oldest connection.
    fn close_one(&mut self, new_address: IpAddr) {
        let oldest_of_each = self.by_address.iter().filter_map(|(address, connections)| {
            Some((
                connections.len(),
                *address,
                *connections.first_key_value()?.0,
            ))
        });
        let chosen = oldest_of_each.max_by_key(|(count, address, number)| {
            (*count, *address == new_address, std::cmp::Reverse(*number))
        });
        if let Some((_, address, number)) = chosen
            && let Some(connection) = self.remove(address, number)
        {
            // This fails only if the client has gone already.
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    fn remove(&mut self, address: IpAddr, number: u64) -> Option<net::TcpStream> {
        let connections = self.by_address.get_mut(&address)?;
        let removed = connections.remove(&number);
        if connections.is_empty() {
            self.by_address.remove(&address);
        }
        removed
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.open.lock().remove(self.address, self.number);
    }
}

impl<S> Accept<TcpStream, S> for ConnectionLimiter {
    type Stream = TcpStream;
    type Service = AddExtension<S, Arc<Permit>>;
    type Future = Ready<io::Result<(TcpStream, Self::Service)>>;

    fn accept(&self, stream: TcpStream, service: S) -> Self::Future {
        let _ = stream.set_nodelay(true);
        let permit = self.admit(&stream);
        ready(permit.map(|permit| (stream, Extension(Arc::new(permit)).layer(service))))
    }
}
