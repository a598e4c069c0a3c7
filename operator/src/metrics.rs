//! The operator's metrics and probes, over plain HTTP.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use crossdock_crds::status::Phase;
use prometheus::core::Collector;
use prometheus::{
    Histogram, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Registry, histogram_opts, opts,
};

use crate::config::HTTP_PORT;
use crate::{Context, Error, tls};

pub struct Metrics {
    registry: Registry,
    groups: IntGaugeVec,
    pub reconciles: IntCounter,
    pub errors: IntCounter,
    pub admissions: IntCounterVec,
    pub formation: Histogram,
    pub leader: IntGauge,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("crossdock_operator".into()), None)?;
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            made: prometheus::Result<C>,
        ) -> prometheus::Result<C> {
            made.and_then(|collector| registry.register(Box::new(collector.clone())).map(|()| collector))
        }
        let r = &registry;
        let build = opts!("build_info", "Always 1; the label has the version.")
            .const_label("version", env!("CARGO_PKG_VERSION"));
        add(r, IntGauge::with_opts(build))?.set(1);
        let buckets = vec![0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 1800.0];
        let formation =
            histogram_opts!("formation_duration_seconds", "From a group's first rank to its epoch.", buckets);
        Ok(Self {
            groups: add(
                r,
                IntGaugeVec::new(
                    opts!("groups", "Groups by phase; only the leader reports them."),
                    &["phase"],
                ),
            )?,
            reconciles: add(r, IntCounter::new("reconciles_total", "Reconcile passes."))?,
            errors: add(r, IntCounter::new("reconcile_errors_total", "Reconcile passes that failed."))?,
            admissions: add(
                r,
                IntCounterVec::new(opts!("admissions_total", "Agents admitted or refused."), &["result"]),
            )?,
            formation: add(r, Histogram::with_opts(formation))?,
            leader: add(r, IntGauge::new("leader", "1 on the replica that leads."))?,
            registry,
        })
    }
}

pub async fn serve(context: Arc<Context>) -> Result<(), Error> {
    let listener = tls::listen(context.config.pod_ip, HTTP_PORT)?;
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/readyz", get(ready))
        .route("/healthz", get("ok"));
    Ok(axum::serve(listener, routes.with_state(context)).await?)
}

async fn ready(State(context): State<Arc<Context>>) -> StatusCode {
    if context.ready.load(Ordering::Relaxed) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn scrape(State(context): State<Arc<Context>>) -> impl IntoResponse {
    let Context { metrics, cache, .. } = &*context;
    // A sum over the replicas must count each group once.
    for phase in Phase::ALL.into_iter().filter(|_| metrics.leader.get() == 1) {
        metrics.groups.with_label_values(&[format!("{phase:?}")]).set(cache.count(phase) as i64);
    }
    let text = prometheus::TextEncoder::new().encode_to_string(&metrics.registry.gather());
    text.map(|text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
