//! Whether `tranche run` will work on this machine.

use tranche_node_agent::host::driver::Driver;

use super::check::{Check, Report};
use crate::{cluster::connection::LocalMode, self_test};

pub fn check(report: &mut Report, mode: LocalMode) {
    if mode == LocalMode::Fallback {
        let message = "no cluster is set up, so these checks are for `tranche run` on this machine";
        report.add(Check::note("cluster", message));
    }
    let driver = match Driver::probe(None) {
        Ok(driver) => driver,
        Err(error) => return report.add(Check::fail("driver", error.to_string())),
    };
    report.add(driver_version(&driver));
    for card in &driver.cards {
        let message = format!(
            "GPU {} ({}) has {} to share",
            card.index, card.model, card.usable
        );
        report.add(Check::ok("card", message));
    }
    for card in &driver.skipped {
        let message = format!("GPU {} cannot be limited: {}", card.index, card.why);
        report.add(Check::note("card", message));
    }
    report.add(match self_test::test_limit(&driver, &driver.cards) {
        Ok(outcome) => Check::ok("limit", outcome),
        Err(error) => Check::fail("limit", format!("{error:#}")),
    });
}

fn driver_version(driver: &Driver) -> Check {
    let version = &driver.version;
    if !driver.is_newer_than_known() {
        return Check::ok("driver", format!("version {version} is supported"));
    }
    let message = format!("version {version} is newer than Tranche knows, so it needs a self-test");
    Check::note("driver", message)
}
