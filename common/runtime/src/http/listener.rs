//! Opening a port, on both IPv4 and IPv6.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};

const BACKLOG: i32 = 1024;

/// The address `[::]` means every address of both families, even on a kernel without IPv6.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    if address.ip() != Ipv6Addr::UNSPECIFIED {
        return TcpListener::bind(address);
    }
    let flags = SocketFlags::CLOEXEC;
    let socket = match net::socket_with(AddressFamily::INET6, SocketType::STREAM, flags, None) {
        Err(Errno::AFNOSUPPORT) => {
            return TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()));
        }
        socket => socket?,
    };
    // The default depends on the sysctl `net.ipv6.bindv6only`.
    sockopt::set_ipv6_v6only(&socket, false)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}
