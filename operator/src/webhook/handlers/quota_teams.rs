//! Warns of a quota that cannot work as it is meant to, given the namespaces and the other quotas.

use tranche_api::Rules;
use tranche_core::{Bytes, QuotaName, Share};

use crate::webhook::{context::Context, directory::Quota};

/// `namespace` is empty for a cluster quota. The context may have an earlier version of the quota.
pub fn warnings(context: &Context, namespace: &str, name: &str, rules: &Rules) -> Vec<String> {
    let mut warnings = Vec::new();
    if rules.weight.is_some() && !rules.counts_everything() {
        warnings.push(
            "spec.weight has no effect on a quota with a podSelector or a gpuSelector; move it to one without".into(),
        );
    }
    if namespace.is_empty() {
        warnings.extend(of_cluster_quota(context, name, rules));
    } else {
        warnings.extend(of_namespaced_quota(context, namespace, rules));
    }
    warnings
}

fn of_cluster_quota(context: &Context, name: &str, rules: &Rules) -> Vec<String> {
    let directory = &context.directory;
    let selected = directory.selected_by(rules);
    let mut warnings = Vec::new();
    if selected.is_empty() {
        warnings.push(
            "spec.namespaceSelector: no namespace matches, so the quota has no effect yet; see kubectl get namespaces --show-labels".into(),
        );
    }
    if rules
        .namespaces
        .as_ref()
        .is_some_and(|selector| selector.selects_all())
    {
        if rules.guaranteed.is_some() || rules.weight.is_some() {
            warnings.push(
                "spec.namespaceSelector selects every namespace, so there is no other team for a guarantee or a weight to count against".into(),
            );
        }
        return warnings;
    }
    if !rules.is_team() {
        return warnings;
    }
    warnings.extend(excess_guarantees(context, "this quota", rules, None));

    // One team may be within another, as within a department.
    let own_name = QuotaName::Cluster(name.into());
    let mut compared = vec![&own_name];
    for namespace in &selected {
        for other in directory
            .cluster_quotas(namespace)
            .filter(|other| other.rules.is_team())
        {
            if compared.contains(&&other.name) {
                continue;
            }
            compared.push(&other.name);
            let theirs = directory.selected_by(&other.rules);
            let shared = theirs
                .iter()
                .filter(|name| selected.binary_search(name).is_ok())
                .count();
            if shared < selected.len() && shared < theirs.len() {
                warnings.push(format!(
                    "spec.namespaceSelector: {} also selects namespace {namespace}; both apply there, \
                     but only the one with fewer namespaces is its team, for weights and bills",
                    other.name
                ));
            }
        }
    }
    warnings
}

fn of_namespaced_quota(context: &Context, namespace: &str, rules: &Rules) -> Vec<String> {
    let mut warnings = Vec::new();
    let teams = context.directory.cluster_quotas(namespace);
    for Quota { name, rules: team } in teams.filter(|quota| quota.rules.is_team()) {
        if rules.weight.is_some() {
            warnings.push(format!(
                "spec.weight has no effect, because the namespace is in a team; set it on {name}"
            ));
        }
        if let (Some(default), Some(max)) = (rules.default, team.max)
            && default.surely_exceeds(max)
        {
            warnings.push(format!(
                "spec.perPod.default: {default} is more than {name} allows a pod ({max}), so no pod of that size can run"
            ));
        }
        if rules.guaranteed.is_some() && rules.counts_everything() {
            let applied = Some((namespace, rules));
            warnings.extend(excess_guarantees(context, &name.to_string(), team, applied));
        }
    }
    warnings
}

/// Warns if a team's namespaces are guaranteed more than the team is, or than it may book. `applied`
/// is a namespace's quota that is not stored yet.
fn excess_guarantees(
    context: &Context,
    team_name: &str,
    team: &Rules,
    applied: Option<(&str, &Rules)>,
) -> Option<String> {
    let capacities = context
        .cards
        .as_ref()
        .map(|cards| cards.capacities_under(team));
    let whole: Bytes = capacities.unwrap_or_default().into_iter().sum();
    let amount = |share: Option<Share>| share.map(|share| share.of(whole));
    let of_namespace = |namespace| match applied {
        Some((applied_to, rules)) if applied_to == namespace => amount(rules.guaranteed),
        _ => context
            .directory
            .own_quotas(namespace)
            .filter(|quota| quota.rules.counts_everything())
            .filter_map(|quota| amount(quota.rules.guaranteed))
            .max(),
    };
    let namespaces = context.directory.selected_by(team).into_iter();
    let sum: Bytes = namespaces.filter_map(of_namespace).sum();
    let guarantee = amount(team.guaranteed).filter(|guarantee| *guarantee > Bytes::ZERO);
    let (field, bound) = match guarantee {
        Some(guarantee) => ("guarantee", guarantee),
        None => ("limit", amount(team.limit)?),
    };
    (sum > bound).then(|| {
        format!(
            "the guarantees of the team's namespaces sum to {sum}, which is more than the {field} of \
             {team_name} ({bound}), so they cannot all be kept"
        )
    })
}
