//! `tranche self-test`, and the hidden `tranche fill`, which is the process that it limits.

use std::process::ExitCode;

use anyhow::Result;
use cudarc::driver::{DriverError, result, sys};
use tranche_core::Bytes;
use tranche_node_agent::host::{
    driver::{Card, Driver},
    self_test::{self, ENOUGH, LIMIT},
};

use crate::{libraries::LIBRARIES, temp_dir::create_in_temp_dir, terminal::print};

pub fn run() -> Result<()> {
    let driver = Driver::probe(None)?;
    let outcome = test_limit(&driver, &driver.cards)?;
    let version = &driver.version;
    Ok(print(&format!(
        "Limits work with driver {version}: {outcome}.\n"
    ))?)
}

/// Has a process take all that it can under a limit. If the limit held, says where it was stopped.
pub fn test_limit(driver: &Driver, cards: &[Card]) -> Result<String> {
    let folder = create_in_temp_dir(|parent| Ok(tempfile::tempdir_in(parent)?))?;
    let held = self_test::run(driver, cards, LIBRARIES.guard(), folder.path())?;
    Ok(format!(
        "a test process with a limit of {LIMIT} was stopped at {held}"
    ))
}

/// Takes GPU memory until it is refused, prints the card's size and what it took, and keeps that
/// memory until its input ends.
pub fn fill() -> ExitCode {
    // SAFETY: loading the driver's library runs nothing but its own start-up code.
    match unsafe { sys::is_culib_present() }.then(allocate_until_refused) {
        Some(Ok((total, taken))) => println!("{total} {}", taken.0),
        Some(Err(DriverError(error))) => println!("{error:?}"),
        None => println!("libcuda.so.1 was not found"),
    }
    let _ = std::io::stdin().read_line(&mut String::new());
    ExitCode::SUCCESS
}

/// Returns the card's size as CUDA reports it, and the amount allocated.
fn allocate_until_refused() -> Result<(usize, Bytes), DriverError> {
    const BLOCK: usize = 16 << 20;
    result::init()?;
    // SAFETY: the device comes from the driver, and its context is never released.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?) }?;
    let mut taken = Bytes::ZERO;
    // SAFETY: the memory is never read.
    while taken < ENOUGH && unsafe { result::malloc_sync(BLOCK) }.is_ok() {
        taken += Bytes(BLOCK as u64);
    }
    let (_free, total) = result::mem_get_info()?;
    Ok((total, taken))
}
