//! Whether `tranche run` will work here.

use tranche_node_agent::{
    driver::{Driver, KNOWN_RELEASES},
    self_test::LIMIT,
};

use super::{Check, Report};
use crate::self_test;

/// `is_asked_for` unless this is checked only for want of a cluster.
pub fn check(report: &mut Report, is_asked_for: bool) {
    if !is_asked_for {
        let found = "none is set up, so this machine is checked for `tranche run`";
        report.add(Check::note("cluster", found, ""));
    }
    let driver = match Driver::probe(None) {
        Ok(driver) => driver,
        Err(error) => return report.add(Check::fail("driver", error.to_string(), "")),
    };
    report.add(if driver.is_newer_than_known() {
        Check::fail(
            "driver",
            format!("{} is newer than `tranche run` knows", driver.version),
            format!(
                "Use release {} or earlier, or a later Tranche.",
                KNOWN_RELEASES.end()
            ),
        )
    } else {
        Check::ok("driver", &driver.version)
    });
    for card in &driver.cards {
        let found = format!(
            "GPU {}, {}, has {} to share",
            card.index, card.model, card.usable
        );
        report.add(Check::ok("card", found));
    }
    for card in &driver.skipped {
        let found = format!("GPU {} cannot be limited: {}", card.index, card.why);
        report.add(Check::note("card", found, ""));
    }
    report.add(match self_test::on(&driver) {
        Ok(held) => Check::ok(
            "limit",
            format!("under a limit of {LIMIT} a process was stopped at {held}"),
        ),
        Err(error) => Check::fail("limit", format!("{error:#}"), ""),
    });
}
