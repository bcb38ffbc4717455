//! One handler for each of the webhook's paths. The chart's `webhook-mutating.yaml` and
//! `webhook-validating.yaml` say which requests reach each.

mod ephemeral_containers;
mod jobs;
mod pods;
mod quota_teams;
mod quotas;
mod reapply;
mod resizes;
mod templates;

use serde_json::Value;

use super::context::{Context, Outcome};

/// Edits an object in place, or refuses it. For an update, `old` is the stored object.
pub type Handler = fn(context: &Context, object: &mut Value, old: Option<&Value>) -> Outcome;

pub const ROUTES: &[(&str, Handler)] = &[
    ("/pods", pods::admit),
    ("/templates", templates::admit),
    ("/jobs", jobs::admit),
    ("/reapplied-pods", reapply::admit_pod),
    ("/reapplied-jobs", reapply::admit_job),
    ("/ephemeral-containers", ephemeral_containers::admit),
    ("/resizes", resizes::admit),
    ("/quotas", quotas::admit),
];
