use futures::FutureExt;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{group, pod};

fn add(cache: &Cache, name: &str, changes: Value) -> Arc<Slot> {
    cache.set_group("team", name, Some(group(name, changes)));
    cache.slot("team", name).unwrap()
}

fn was_woken(slot: &Slot) -> bool {
    slot.wake.notified().now_or_never().is_some()
}

#[test]
fn the_first_group_keeps_the_key_until_it_is_deleted() {
    let cache = Cache::default();
    let holder = |slot: &Slot| cache.observe(slot).unwrap().key_holder;
    let first = add(&cache, "z", json!({"metadata": {"resourceVersion": "9"}}));
    let later = add(&cache, "a", json!({"metadata": {"resourceVersion": "10"}}));
    assert_eq!((holder(&first), holder(&later)), (None, Some("z".into())));
    add(&cache, "z", json!({"metadata": {"resourceVersion": "11"}, "status": {"phase": "Ready"}}));
    assert_eq!((holder(&first), holder(&later)), (None, Some("z".into())));

    was_woken(&later);
    cache.set_group("team", "z", None);
    assert!(was_woken(&later) && cache.observe(&first).is_none());
    assert_eq!(holder(&later), None);
}

#[test]
fn a_group_made_again_is_another_group() {
    let cache = Cache::default();
    let old = add(&cache, "g", json!({}));
    cache.set_child(ChildKind::Service, "team", "g", Some(Child { owner: old.uid.clone(), job: None }));
    assert_eq!(cache.observe(&old).unwrap().children.len(), 1);
    let new = add(&cache, "g", json!({"metadata": {"uid": "second"}}));
    assert!(cache.observe(&old).is_none() && cache.observe(&new).unwrap().children.is_empty());
}

#[test]
fn only_a_change_in_a_pods_facts_wakes_its_group() {
    let cache = Cache::default();
    let (slot, other) = (add(&cache, "g", json!({})), add(&cache, "h", json!({"spec": {"groupKey": 2}})));
    cache.set_pod("team", "p", Some(pod("p", 0, 0)));
    assert!(was_woken(&slot));
    cache.set_pod("team", "p", Some(pod("p", 0, 0)));
    assert!(!was_woken(&slot));
    cache.set_pod("team", "p", Some(PodFacts { label: "h".into(), group: "h".into(), ..pod("p", 0, 0) }));
    assert!(was_woken(&slot) && was_woken(&other));
    assert_eq!([&slot, &other].map(|slot| cache.observe(slot).unwrap().pods.len()), [0, 1]);
}

#[test]
fn replicas_are_found_by_their_pods_and_do_not_contest_the_key() {
    let cache = Cache::default();
    let slot = add(&cache, "g", json!({}));
    add(&cache, "g-unrelated", json!({"spec": {"groupKey": 2}}));
    cache.set_pod("team", "p", Some(PodFacts { group: "g-1".into(), ..pod("p", 0, 0) }));
    let copy = serde_json::from_value(crate::build::replica(&group("g", json!({})), "g-0")).unwrap();
    cache.set_group("team", "g-0", Some(copy));
    let observed = cache.observe(&slot).unwrap();
    let found = observed.replicas.iter().map(|(name, r)| (&name[..], r.group.is_some(), r.a_pod.is_some()));
    assert_eq!(found.collect::<Vec<_>>(), [("g-0", true, false), ("g-1", false, true)]);
    assert_eq!(cache.observe(&cache.slot("team", "g-0").unwrap()).unwrap().key_holder, None);
}
