//! Waking a waiting job, which may be another user's, so that it reads the queue again.
//!
//! It is done with an empty datagram to an abstract Unix socket. The job trusts nothing about it, and
//! reads the queue from time to time anyway, so a lost one only delays it.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    thread::sleep,
    time::Duration,
};

/// A job is woken at most once in this time, however many datagrams it is sent.
const MIN_SLEEP: Duration = Duration::from_millis(20);
/// The most datagrams that one wakeup stands for.
const MAX_DATAGRAMS: usize = 1024;

pub struct Wakeups(UnixDatagram);

impl Wakeups {
    pub fn listen(job_id: u64) -> io::Result<Self> {
        UnixDatagram::bind_addr(&address(job_id)?).map(Self)
    }

    /// Sleeps for about this long, and says whether it was woken early.
    pub fn sleep(&self, time: Duration) -> io::Result<bool> {
        sleep(MIN_SLEEP);
        self.0.set_nonblocking(false)?;
        self.0.set_read_timeout(Some(time.max(MIN_SLEEP)))?;
        let receive = || self.0.recv(&mut []).is_ok();
        let is_woken = receive();
        self.0.set_nonblocking(true)?;
        let _ = (0..MAX_DATAGRAMS).all(|_| receive());
        Ok(is_woken)
    }

    /// It never waits.
    pub fn wake(&self, job_id: u64) {
        let _ = self
            .0
            .set_nonblocking(true)
            .and_then(|()| self.0.send_to_addr(&[], &address(job_id)?));
    }
}

fn address(job_id: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tranche-job-{job_id:016x}"))
}
