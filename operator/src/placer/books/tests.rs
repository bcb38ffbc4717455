use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_api::names::{GPU_MEMORY, PLACEMENT, SLICES};

use super::*;

fn object<K: DeserializeOwned>(name: &str, mut body: Value) -> K {
    body["metadata"]["name"] = name.into();
    body["metadata"]["uid"] = name.into();
    serde_json::from_value(body).unwrap()
}

/// Node `a` has two cards of 24 GiB, and `b` one of 80 GiB.
fn books() -> Books {
    let mut books = Books::default();
    for (node, cards) in [("a", vec![24u64, 24]), ("b", vec![80])] {
        let slices = cards.iter().sum::<u64>() * 4;
        let cards = cards.iter().enumerate().map(|(i, gib)| {
            json!({"uuid": format!("{node}{i}"), "model": "", "totalBytes": gib << 30, "capacityBytes": gib << 30})
        });
        let ready = tranche_api::condition(&[], "Ready", true, "Ready", String::new());
        let status = json!({"cards": cards.collect::<Vec<_>>(), "conditions": [ready]});
        books
            .fleet
            .cards_changed(Change::Present(object(node, json!({"spec": {}, "status": status}))));
        let status = json!({"allocatable": {SLICES: slices.to_string()}});
        books.fleet.node_changed(Change::Present(object(node, json!({"status": status}))));
    }
    books
}

fn set_quota(books: &mut Books, name: &str, limit: &str) {
    let metadata = json!({"namespace": "team", "generation": books.quotas.revision});
    books.quotas.changed(Change::Present(object(
        name,
        json!({"metadata": metadata, "spec": {"limit": limit}}),
    )));
}

fn pod(name: &str, share: &str) -> Pod {
    let container = json!({"name": "app", "resources": {"limits": {SLICES: "1"}}});
    let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let metadata = json!({"namespace": "team", "annotations": {GPU_MEMORY: share}});
    object(
        name,
        json!({"metadata": metadata, "spec": {"containers": [container]}, "status": {"conditions": [refused]}}),
    )
}

fn reserve(books: &mut Books, pod: &Pod, nodes: &[&str]) -> Result<String, String> {
    let nodes: Vec<_> = nodes.iter().map(|node| node.to_string()).collect();
    books.reserve(&Claim::of(pod).unwrap(), &nodes, Instant::now()).map(|nodes| nodes[0].clone())
}

/// The pod as the API server has it once bound.
fn bind(books: &mut Books, mut pod: Pod, node: &str) -> Result<Pod, String> {
    let placement = books.begin_bind(&Claim::of(&pod).unwrap(), node)?;
    books.bind_ended(&Id::of(&pod).uid, true);
    pod.metadata.annotations.as_mut().unwrap().insert(PLACEMENT.into(), placement.to_annotation());
    pod.spec.as_mut().unwrap().node_name = Some(node.into());
    Ok(pod)
}

#[test]
fn a_reservation_keeps_a_burst_out_of_one_gap_until_it_expires() {
    let mut books = books();
    for name in ["one", "two"] {
        assert_eq!(reserve(&mut books, &pod(name, "14Gi"), &["a"]).unwrap(), "a");
    }
    let late = pod("late", "16Gi");
    let why = reserve(&mut books, &late, &["a"]).unwrap_err();
    assert_eq!(
        why,
        "the pod needs 16Gi of GPU memory and the most free on one card is 10Gi (of 24Gi, on a)"
    );
    books.due_to_wake(9, Instant::now() + RESERVATION);
    assert!(reserve(&mut books, &late, &["a"]).is_ok());
}

#[test]
fn every_quota_applies() {
    let mut books = books();
    set_quota(&mut books, "tight", "25%");
    set_quota(&mut books, "loose", "100Gi");
    bind(&mut books, pod("first", "30Gi"), "b").unwrap();
    let why = reserve(&mut books, &pod("second", "25%"), &["a", "b"]).unwrap_err();
    assert_eq!(
        why,
        "the pod needs 6Gi of GPU memory and quota tight has 2Gi left (30Gi of 32Gi booked)"
    );
}

#[test]
fn an_unreadable_quota_or_placement_fails_closed() {
    let mut books = books();
    let mut stranger = bind(&mut books, pod("stranger", "1Gi"), "a").unwrap();
    stranger
        .metadata
        .annotations
        .as_mut()
        .unwrap()
        .insert(PLACEMENT.into(), r#"{"version":9}"#.into());
    books.pod_changed(Change::Present(stranger));
    assert_eq!(reserve(&mut books, &pod("next", "1Gi"), &["a", "b"]).unwrap(), "b");
    set_quota(&mut books, "bad", "150%");
    assert!(reserve(&mut books, &pod("next", "1Gi"), &["a", "b"]).is_err());
}

#[test]
fn a_waiting_pod_is_woken_once_when_room_appears() {
    let mut books = books();
    let holder = bind(&mut books, pod("holder", "80Gi"), "b").unwrap();
    books.pod_changed(Change::Present(pod("waiter", "40Gi")));
    assert_eq!(books.due_to_wake(9, Instant::now()), []);
    books.pod_changed(Change::Gone(Id::of(&holder)));
    assert_eq!(books.due_to_wake(9, Instant::now())[0].name, "waiter");
    assert_eq!(books.due_to_wake(9, Instant::now()), []);
}

#[test]
fn a_pod_that_came_and_went_unseen_is_released_by_the_next_list() {
    let mut books = books();
    let began = Instant::now();
    bind(&mut books, pod("brief", "80Gi"), "b").unwrap();
    books.pod_changed(Change::Listed { began });
    assert_eq!(books.quotas.booked("team"), Bytes::gib(80));
    books.pod_changed(Change::Listed { began: Instant::now() + Duration::from_nanos(1) });
    assert_eq!(books.quotas.booked("team"), Bytes::ZERO);
}

#[test]
fn victims_count_only_if_they_free_a_card() {
    let mut books = books();
    for (name, share) in [("big", "20Gi"), ("small", "2Gi"), ("other", "20Gi")] {
        bind(&mut books, pod(name, share), "a").unwrap();
    }
    let claim = Claim::of(&pod("urgent", "16Gi")).unwrap();
    assert!(!books.fits_without(&claim, "a", &["small"]));
    assert!(books.fits_without(&claim, "a", &["big"]));
    assert_eq!(books.quotas.booked("team"), Bytes::gib(42));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_overbooked_or_leaked(steps in vec((0u8..10, 0usize..30, 1u64..30), 1..150)) {
        let start = |bound: &HashMap<usize, Pod>| {
            let mut books = books();
            set_quota(&mut books, "team", "100Gi");
            bound.values().for_each(|pod| books.pod_changed(Change::Present(pod.clone())));
            books
        };
        let mut bound = HashMap::new();
        let mut books = start(&bound);
        for (serial, (step, slot, size)) in steps.into_iter().enumerate() {
            let share = if size % 3 == 0 { format!("{size}%") } else { format!("{size}Gi") };
            let new = pod(&format!("pod{serial}"), &share);
            match (step, bound.get(&slot)) {
                (0, _) => books = start(&bound),
                (1, _) => _ = reserve(&mut books, &new, &["a", "b"]),
                (2..5, Some(pod)) => books.pod_changed(Change::Present(pod.clone())),
                (_, Some(_)) => books.pod_changed(Change::Gone(Id::of(&bound.remove(&slot).unwrap()))),
                (_, None) => if let Ok(best) = reserve(&mut books, &new, &["a", "b"]) {
                    // The scheduler may prefer another node than the one reserved.
                    let node = if step == 9 { "b" } else { &best };
                    bound.extend(bind(&mut books, new, node).ok().map(|pod| (slot, pod)));
                },
            }
            let grants: Vec<_> = bound.values().map(|pod| Placement::of(pod).unwrap().pools[0].cards[0].clone()).collect();
            let on = |card: &str| grants.iter().filter(|grant| grant.uuid.starts_with(card)).map(|grant| grant.booked).sum::<u64>();
            prop_assert!(on("a0") <= 24 << 30 && on("a1") <= 24 << 30 && on("b0") <= 80 << 30 && on("") <= 100 << 30);
        }
        bound.values().for_each(|pod| books.pod_changed(Change::Gone(Id::of(pod))));
        books.due_to_wake(9, Instant::now() + RESERVATION);
        prop_assert_eq!(books.quotas.booked("team"), Bytes::ZERO);
        for site in ["a", "b"].map(|node| books.fleet.site(node).unwrap()) {
            prop_assert!(site.cards().iter().all(|card| card.free == card.capacity));
        }
    }
}
