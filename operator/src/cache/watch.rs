//! Feeds the cache from watches.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;

use crossdock_crds::CommunicatorGroup;
use crossdock_crds::names::GROUP_LABEL;
use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::core::DeserializeGuard;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::{Cache, Child, ChildKind};
use crate::Context;
use crate::pod::PodFacts;

/// Starts the watches, and returns once each has listed its objects.
pub async fn start(context: &Arc<Context>) {
    // Each watch drops its sender when it has listed.
    let (listing, mut all_listed) = mpsc::channel::<()>(1);
    let watched = &context.config.watched;
    for namespace in watched.iter().map(Some).chain(watched.is_empty().then_some(None)) {
        let scope = Scope { context, namespace, listing: &listing };
        scope.mirror::<CommunicatorGroup>("", |cache, namespace, name, group| {
            cache.set_group(namespace, name, group)
        });
        scope.mirror::<Pod>(GROUP_LABEL, |cache, namespace, name, pod| {
            cache.set_pod(namespace, name, pod.as_ref().and_then(PodFacts::of));
        });
        scope.mirror::<Job>(GROUP_LABEL, |cache, namespace, name, job| {
            cache.set_child(ChildKind::Job, namespace, name, job.as_ref().and_then(Child::of_job));
        });
        scope.mirror::<Service>(GROUP_LABEL, |cache, namespace, name, service| {
            cache.set_child(
                ChildKind::Service,
                namespace,
                name,
                service.and_then(|s| Child::of(&s.metadata)),
            );
        });
        if context.config.network_policy.is_some() {
            scope.mirror::<NetworkPolicy>(GROUP_LABEL, |cache, namespace, name, policy| {
                cache.set_child(
                    ChildKind::Policy,
                    namespace,
                    name,
                    policy.and_then(|p| Child::of(&p.metadata)),
                );
            });
        }
    }
    drop(listing);
    all_listed.recv().await;
}

struct Scope<'a> {
    context: &'a Arc<Context>,
    namespace: Option<&'a String>,
    listing: &'a mpsc::Sender<()>,
}

impl Scope<'_> {
    /// Calls `set` with each object that has `label`, and with `None` when one goes.
    fn mirror<K>(&self, label: &str, set: fn(&Cache, &str, &str, Option<K>))
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + Debug
            + DeserializeOwned
            + Send
            + 'static,
    {
        let (context, mut listing) = (self.context.clone(), Some(self.listing.clone()));
        let api: Api<DeserializeGuard<K>> = match self.namespace {
            Some(namespace) => Api::namespaced(context.client.clone(), namespace),
            None => Api::all(context.client.clone()),
        };
        // A page of whole pods is the largest thing that the operator ever holds.
        let config = watcher::Config::default().labels(label).page_size(100);
        let mut events = watcher::watcher(api, config).default_backoff().boxed();
        let key = |object: &DeserializeGuard<K>| (object.namespace().unwrap_or_default(), object.name_any());
        tokio::spawn(async move {
            let kind = &*K::kind(&());
            // After a broken watch, what the new list lacks was deleted in between.
            let (mut known, mut unconfirmed) = (HashSet::new(), HashSet::new());
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => unconfirmed.extend(known.drain()),
                    Ok(Event::InitApply(object) | Event::Apply(object)) => {
                        let key = key(&object);
                        match object.0 {
                            Ok(object) => set(&context.cache, &key.0, &key.1, Some(object)),
                            Err(bad) => tracing::warn!(
                                kind,
                                namespace = key.0,
                                name = key.1,
                                error = bad.error,
                                "unreadable"
                            ),
                        }
                        unconfirmed.remove(&key);
                        known.insert(key);
                    }
                    Ok(Event::Delete(object)) => {
                        let key = key(&object);
                        set(&context.cache, &key.0, &key.1, None);
                        known.remove(&key);
                    }
                    Ok(Event::InitDone) => {
                        unconfirmed
                            .drain()
                            .for_each(|(namespace, name)| set(&context.cache, &namespace, &name, None));
                        listing.take();
                    }
                    Err(error) => tracing::warn!(kind, %error, "the watch broke; trying again"),
                }
            }
        });
    }
}
