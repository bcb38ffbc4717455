//! All the quotas, and which of them cover each namespace.

use rustc_hash::{FxHashMap, FxHashSet};
use tranche_core::selector::CardSelector;

use super::{
    booking::Booking,
    namespace::NamespaceInfo,
    node_info::NodeInfo,
    nodes::Nodes,
    quota::{Adjustment, Quota},
};
use crate::types::{
    labels::Labels,
    object::ObjectKey,
    pod::PodMeta,
    specs::{QuotaScope, QuotaSpec},
};

#[derive(Default)]
pub struct Quotas {
    /// By name.
    namespaces: FxHashMap<String, NamespaceInfo>,
    /// By UID.
    cluster_quotas: FxHashMap<String, Quota>,
    default_spec: Option<QuotaSpec>,
    uses_weights: bool,
    /// Rises whenever a spec changes, or the namespaces of a quota do.
    pub(super) revision: u64,
}

/// Reading.
impl Quotas {
    pub fn all(&self) -> impl Iterator<Item = &Quota> {
        let local = self
            .namespaces
            .values()
            .flat_map(NamespaceInfo::local_quotas);
        local.chain(self.cluster_quotas.values())
    }

    pub fn namespace(&self, name: &str) -> Option<&NamespaceInfo> {
        self.namespaces.get(name)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = (&String, &NamespaceInfo)> {
        self.namespaces.iter()
    }

    /// The quotas of a namespace: its own, and then those of the cluster.
    pub fn of<'a>(&'a self, namespace: &'a NamespaceInfo) -> impl Iterator<Item = &'a Quota> {
        let cluster = self.cluster_quotas_of(namespace);
        namespace.local_quotas().chain(cluster)
    }

    pub fn covering<'a>(&'a self, pod: &'a PodMeta) -> impl Iterator<Item = &'a Quota> {
        let namespace = self.namespace(&pod.key.namespace).into_iter();
        namespace
            .flat_map(|namespace| self.of(namespace))
            .filter(|quota| quota.spec.pods.matches(&pod.labels))
    }

    /// The quota of a namespace's team. If several could be, it is the narrowest.
    pub fn team_of<'a>(&'a self, namespace: &'a NamespaceInfo) -> Option<&'a Quota> {
        self.cluster_quotas_of(namespace)
            .filter(|quota| quota.spec.is_team())
            .min_by_key(|quota| quota.width())
    }

    /// Whether there is a team or a weight. Without either, pods wait in order of age alone.
    pub fn uses_weights(&self) -> bool {
        self.uses_weights
    }

    /// Whether a namespace may have quotas that are not known yet, because it is not known itself.
    pub fn awaits_namespace(&self, name: &str) -> bool {
        let depends_on_namespaces = self.default_spec.is_some() || !self.cluster_quotas.is_empty();
        depends_on_namespaces
            && self
                .namespace(name)
                .and_then(NamespaceInfo::labels)
                .is_none()
    }

    pub(super) fn uses_selector(&self, cards: &CardSelector) -> bool {
        let mut specs = self
            .default_spec
            .iter()
            .chain(self.all().map(|quota| &quota.spec));
        specs.any(|spec| spec.cards == *cards)
    }

    fn cluster_quotas_of<'a>(
        &'a self,
        namespace: &'a NamespaceInfo,
    ) -> impl Iterator<Item = &'a Quota> {
        let keys = namespace.cluster_quotas.iter();
        keys.filter_map(|key| self.cluster_quotas.get(&key.uid))
    }
}

/// Changing.
impl Quotas {
    /// Adds a booking to the totals of its namespace and of its quotas, or subtracts it.
    pub(super) fn adjust(&mut self, node: &NodeInfo, booking: &Booking, adjustment: Adjustment) {
        let name = &booking.meta.key.namespace;
        let namespace = match self.namespaces.get_mut(name) {
            Some(namespace) => namespace,
            None => self.namespaces.entry(name.clone()).or_default(),
        };
        match adjustment {
            Adjustment::Add => namespace.bookings += 1,
            Adjustment::Subtract => namespace.bookings -= 1,
        }
        adjustment.apply(&mut namespace.staying, booking.staying());
        let local = namespace.own_quotas.iter_mut();
        for Quota { spec, usage, .. } in local.chain(&mut namespace.default_quota) {
            usage.adjust(spec, node, booking, adjustment);
        }
        for key in &namespace.cluster_quotas {
            if let Some(Quota { spec, usage, .. }) = self.cluster_quotas.get_mut(&key.uid) {
                usage.adjust(spec, node, booking, adjustment);
            }
        }
        if namespace.is_vacant() {
            self.namespaces.remove(name);
        }
    }

    pub(super) fn apply(&mut self, key: ObjectKey, spec: QuotaSpec, nodes: &mut Nodes) {
        if let Some(old) = self.get_mut(&key)
            && old.spec.counts_the_same_as(&spec)
        {
            if old.spec != spec {
                old.spec = spec;
                self.note_change();
            }
            return;
        }
        self.delete(&key, nodes);
        nodes.track_selector(&spec.cards);
        let affected = self.namespaces_in(&spec.scope);
        let quota = Quota::new(key, spec, affected.clone());
        self.recounting(&affected, nodes, |quotas| match &quota.spec.scope {
            QuotaScope::Namespace(name) => {
                let namespace = quotas.namespaces.entry(name.clone()).or_default();
                let own = &mut namespace.own_quotas;
                let position = own.partition_point(|other| other.key.name < quota.key.name);
                own.insert(position, quota);
            }
            QuotaScope::Cluster(_) => {
                quotas.cluster_quotas.insert(quota.key.uid.clone(), quota);
            }
            QuotaScope::Default => quotas.default_spec = Some(quota.spec),
        });
    }

    pub(super) fn delete(&mut self, key: &ObjectKey, nodes: &mut Nodes) {
        let Some(old) = self.get_mut(key) else {
            return;
        };
        let affected = old.namespaces.clone();
        let cards = old.spec.cards.clone();
        self.recounting(&affected, nodes, |quotas| {
            quotas.cluster_quotas.remove(&key.uid);
            if let Some(namespace) = quotas.namespaces.get_mut(&key.namespace) {
                namespace.own_quotas.retain(|quota| quota.key != *key);
            }
        });
        if !self.uses_selector(&cards) {
            nodes.selections.remove(&cards);
        }
    }

    pub(super) fn apply_namespace(&mut self, key: ObjectKey, labels: Labels, nodes: &Nodes) {
        let object = Some((key.uid, labels));
        let known = self.namespace(&key.name);
        if known.is_none_or(|known| known.object != object) {
            self.set_namespace(key.name, object, nodes);
        }
    }

    pub(super) fn delete_namespace(&mut self, key: ObjectKey, nodes: &Nodes) {
        let known = self
            .namespace(&key.name)
            .and_then(|known| known.object.as_ref());
        if known.is_some_and(|(uid, _)| *uid == key.uid) {
            self.set_namespace(key.name, None, nodes);
        }
    }

    fn set_namespace(&mut self, name: String, object: Option<(String, Labels)>, nodes: &Nodes) {
        let affected = FxHashSet::from_iter([name.clone()]);
        self.recounting(&affected, nodes, |quotas| {
            quotas.namespaces.entry(name).or_default().object = object;
        });
    }

    fn get_mut(&mut self, key: &ObjectKey) -> Option<&mut Quota> {
        match self.cluster_quotas.get_mut(&key.uid) {
            Some(quota) => Some(quota),
            None => {
                let own = &mut self.namespaces.get_mut(&key.namespace)?.own_quotas;
                own.iter_mut().find(|quota| quota.key == *key)
            }
        }
    }

    /// The namespaces that a quota with this scope can cover.
    fn namespaces_in(&self, scope: &QuotaScope) -> FxHashSet<String> {
        match scope {
            QuotaScope::Namespace(name) => FxHashSet::from_iter([name.clone()]),
            QuotaScope::Cluster(selector) => self
                .namespaces()
                .filter(|(_, info)| info.labels().is_some_and(|labels| selector.matches(labels)))
                .map(|(name, _)| name.clone())
                .collect(),
            QuotaScope::Default => self.namespaces.keys().cloned().collect(),
        }
    }

    /// Makes a change that can alter which quotas cover the `affected` namespaces, and moves their
    /// bookings to the quotas that cover them afterwards.
    fn recounting(
        &mut self,
        affected: &FxHashSet<String>,
        nodes: &Nodes,
        change: impl FnOnce(&mut Self),
    ) {
        let has_bookings = |name| self.namespace(name).is_some_and(|info| info.bookings > 0);
        let mut bookings = Vec::new();
        if affected.iter().map(String::as_str).any(has_bookings) {
            for node in nodes.all() {
                let on_node = node.bookings.iter();
                let moved = on_node.filter(|pod| affected.contains(&pod.meta.key.namespace));
                bookings.extend(moved.map(|booking| (node, booking)));
            }
        }
        for (node, booking) in &bookings {
            self.adjust(node, booking, Adjustment::Subtract);
        }
        change(self);
        for name in affected {
            self.match_quotas(name);
        }
        for (node, booking) in &bookings {
            self.adjust(node, booking, Adjustment::Add);
        }
        self.note_change();
    }

    /// Works out which cluster quotas select a namespace, and whether it gets the default quota.
    fn match_quotas(&mut self, name: &str) {
        let Some(mut namespace) = self.namespaces.remove(name) else {
            return;
        };
        namespace.cluster_quotas.clear();
        for quota in self.cluster_quotas.values_mut() {
            if let QuotaScope::Cluster(selector) = &quota.spec.scope
                && namespace
                    .labels()
                    .is_some_and(|labels| selector.matches(labels))
            {
                quota.namespaces.insert(name.into());
                namespace.cluster_quotas.push(quota.key.clone());
            } else {
                quota.namespaces.remove(name);
            }
        }
        namespace.cluster_quotas.sort_by(|a, b| a.name.cmp(&b.name));

        let has_no_quota = namespace.object.is_some()
            && namespace.own_quotas.is_empty()
            && self.team_of(&namespace).is_none();
        let default_spec = self.default_spec.as_ref().filter(|_| has_no_quota);
        namespace.default_quota = default_spec.map(|spec| {
            let key = ObjectKey {
                namespace: name.into(),
                ..ObjectKey::default()
            };
            Quota::new(key, spec.clone(), FxHashSet::from_iter([name.into()]))
        });
        if !namespace.is_vacant() {
            self.namespaces.insert(name.into(), namespace);
        }
    }

    fn note_change(&mut self) {
        self.revision += 1;
        let uses_weights = self
            .all()
            .any(|quota| quota.spec.weight.is_some() || quota.spec.is_team());
        self.uses_weights = uses_weights;
    }
}
