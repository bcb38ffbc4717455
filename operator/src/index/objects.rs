//! What objects of every kind have: names and label selectors.

use kube::{
    Resource,
    core::{Expression, Selector},
};
use tranche_runtime::ObjectRef;
use tranche_scheduler::{LabelRequirement, LabelSelector, ObjectKey};

pub fn key(id: &ObjectRef) -> ObjectKey {
    ObjectKey {
        namespace: id.namespace.clone(),
        name: id.name.clone(),
        uid: id.uid.clone(),
    }
}

pub fn key_of(object: &impl Resource) -> ObjectKey {
    key(&ObjectRef::of(object))
}

pub fn object_ref(key: &ObjectKey) -> ObjectRef {
    ObjectRef {
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        uid: key.uid.clone(),
    }
}

pub fn label_selector(selector: Selector) -> LabelSelector {
    let requirement = |expression| match expression {
        Expression::In(key, values) => LabelRequirement::In(key, values),
        Expression::NotIn(key, values) => LabelRequirement::NotIn(key, values),
        Expression::Equal(key, value) => LabelRequirement::In(key, [value].into()),
        Expression::NotEqual(key, value) => LabelRequirement::NotIn(key, [value].into()),
        Expression::Exists(key) => LabelRequirement::Exists(key),
        Expression::DoesNotExist(key) => LabelRequirement::DoesNotExist(key),
    };
    LabelSelector(selector.into_iter().map(requirement).collect())
}
