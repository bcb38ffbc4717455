//! `tranche self-test`, and the process that it limits.

use std::process::ExitCode;

use cudarc::driver::{DriverError, result, sys};
use tranche_core::Bytes;
use tranche_node_agent::{
    driver::Driver,
    self_test::{self, ENOUGH, LIMIT},
};

use crate::run::folder;

pub fn run() -> ExitCode {
    let test = || {
        let (driver, folder) = (
            Driver::probe(None)?,
            folder::in_temporary_folder(|parent| Ok(tempfile::tempdir_in(parent)?))?,
        );
        let held = self_test::run(&driver, crate::LIBRARIES.guard(), folder.path())?;
        println!(
            "driver {}: under a limit of {LIMIT} a process was stopped at {held}",
            driver.version
        );
        anyhow::Ok(())
    };
    test().map_or_else(
        |error| {
            eprintln!("tranche: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

pub fn fill() -> ExitCode {
    // SAFETY: loading the driver's library runs nothing but its own start-up code.
    match unsafe { sys::is_culib_present() }.then(take_all) {
        Some(Ok(total)) => println!("{total}"),
        Some(Err(DriverError(error))) => println!("{error:?}"),
        None => println!("libcuda.so.1 was not found"),
    }
    let _ = std::io::stdin().read_line(&mut String::new());
    ExitCode::SUCCESS
}

fn take_all() -> Result<usize, DriverError> {
    const BLOCK: usize = 16 << 20;
    result::init()?;
    // SAFETY: the device comes from the driver, and its context is never released.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?) }?;
    let mut taken = Bytes::ZERO;
    // SAFETY: the memory is never read.
    while taken < ENOUGH && unsafe { result::malloc_sync(BLOCK) }.is_ok() {
        taken += Bytes(BLOCK as u64);
    }
    Ok(result::mem_get_info()?.1)
}
