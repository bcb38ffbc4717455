//! `gpu-hold SIZE` takes GPU memory through the CUDA driver API, says so, and keeps it.
//! `gpu-hold SIZE SECONDS` then makes a CUDA call every so many seconds, which wakes it if it is parked.
//!
//! It exits with 3 when there is not enough, and with 2 when it is called wrongly.

use std::{env, process::ExitCode, thread, time::Duration};

use cudarc::driver::{
    DriverError, result,
    sys::{self, CUresult},
};
use tranche_core::{Bytes, Share};

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let fail = |status, message: &str| {
        eprintln!("gpu-hold: {message}");
        ExitCode::from(status)
    };
    let (size, pause) = match parse(&arguments) {
        Ok(parsed) => parsed,
        Err(message) => return fail(2, &message),
    };
    // SAFETY: loading the driver's library runs nothing but its own start-up code.
    if !unsafe { sys::is_culib_present() } {
        return fail(1, "libcuda.so.1 was not found");
    }
    match hold(size) {
        Ok((held, total)) => println!("held {} of {}", held.whole_mib(), total.whole_mib()),
        Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => return fail(3, "out of memory"),
        Err(DriverError(error)) => return fail(1, &format!("{error:?}")),
    }
    leave_at_a_signal();
    for round in 1u64.. {
        thread::sleep(pause);
        if let Err(DriverError(error)) = result::ctx::synchronize() {
            return fail(1, &format!("{error:?}"));
        }
        println!("call {round} returned");
    }
    ExitCode::SUCCESS
}

fn parse(arguments: &[String]) -> Result<(Share, Duration), String> {
    let usage = || "usage: gpu-hold SIZE [SECONDS]".to_owned();
    let (size, pause) = match arguments {
        [size] => (size, Duration::MAX),
        [size, seconds] => (
            size,
            Duration::from_secs(seconds.parse().map_err(|_| usage())?),
        ),
        _ => return Err(usage()),
    };
    Ok((
        Share::parse_bound(size).map_err(|error| error.to_string())?,
        pause,
    ))
}

fn hold(size: Share) -> Result<(Bytes, Bytes), DriverError> {
    result::init()?;
    let device = result::device::get(0)?;
    // SAFETY: the device comes from the driver, and its context is never released.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(device)?) }?;
    let total = Bytes(result::mem_get_info()?.1 as u64);
    let size = size.of(total);
    if size > Bytes::ZERO {
        // SAFETY: the memory is never read.
        unsafe { result::malloc_sync(size.0.try_into().unwrap_or(usize::MAX)) }?;
    }
    Ok((size, total))
}

/// As the first process of a container, it gets only the signals that it has a handler for.
fn leave_at_a_signal() {
    extern "C" fn leave(_: libc::c_int) {
        // SAFETY: `_exit` may be called in a signal handler.
        unsafe { libc::_exit(0) }
    }
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: the handler has the right signature.
        unsafe { libc::signal(signal, leave as *const () as usize) };
    }
}
