//! The leader, and the extender through which a stock `kube-scheduler` consults its books.
//!
//! The books exist only in the leader's memory, and are rebuilt from pods by each new leader.

mod absence;
mod autoscaling;
mod bind;
mod chores;
mod driver_upgrades;
mod evacuate;
mod evict;
mod extender;
mod failed_cards;
mod fence;
mod replicas;
pub mod scheduler_probe;
mod term;
#[cfg(test)]
mod tests;

use std::{future::pending, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, runtime::watcher};
use tokio::sync::watch;
use tranche_runtime::{Change, http::Server, metrics::Page, watch_objects};

pub use self::driver_upgrades::DriverUpgrades;
use self::term::{Term, now};
use crate::{
    Options,
    metrics::{Metrics, timed},
};

/// The term in office, once its books are whole.
type Office = watch::Receiver<Option<Arc<Term>>>;

/// Adds the leader's metrics.
pub fn fill(office: &Office, page: &mut Page) {
    let term = office.borrow().clone();
    page.gauge(
        "leader",
        "Whether this replica places pods",
        &[],
        term.is_some(),
    );
    term.into_iter()
        .for_each(|term| term.books.lock().figures(page, now()));
}

pub async fn run(
    client: Client,
    options: &Options,
    metrics: &Metrics,
    set_office: watch::Sender<Option<Arc<Term>>>,
) -> Result<()> {
    // A scheduler signs with its host name and an id that is new each time it starts.
    let ours = format!("{}_", options.identity);
    let (set_holder, mut holder) = watch::channel(None);
    let config = watcher::Config::default().fields(&format!("metadata.name={}", options.name));
    let lease = watch_objects(
        Api::<Lease>::default_namespaced(client.clone()),
        config,
        |change| {
            let now = match change {
                Change::Apply(lease) => {
                    fence::tenure(&lease).filter(|(holder, _)| holder.starts_with(&ours))
                }
                Change::Delete(_) => None,
                Change::InitDone { .. } => return,
            };
            set_holder.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
        },
    );

    let routes = timed(extender::routes(set_office.subscribe()), &metrics.placement);
    let lead = async {
        loop {
            let tenure = holder.borrow_and_update().clone();
            let serve = async {
                match tenure {
                    Some(tenure) => {
                        let term = Term::new(client.clone(), options, metrics, tenure);
                        tokio::select! {
                            () = term.serve(&set_office) => {}
                            never = absence::run(client.clone()) => match never {},
                        }
                    }
                    None => pending().await,
                }
            };
            tokio::select! {
                () = serve => {}
                changed = holder.changed() => changed?,
            }
            set_office.send_replace(None);
        }
    };
    tokio::select! {
        result = Server::open(options.extender_address, extender::LIMITS)?.serve(routes) => result,
        result = lead => result,
        never = lease => match never {},
    }
}
