//! The instruments that every layer counts on. Names follow controller-runtime's where it has one.

use prometheus_client::{
    encoding::text::{encode, encode_registry},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

/// No label may take a value per object.
type Labels<const N: usize> = [(&'static str, String); N];
type Counters<const N: usize> = Family<Labels<N>, Counter>;
type Gauges<const N: usize> = Family<Labels<N>, Gauge>;
type Timings = Family<Labels<1>, Histogram, fn() -> Histogram>;

/// The metrics that an author has registered.
#[derive(Default)]
pub(crate) struct AuthorsMetrics {
    registry: Registry,
    names: Vec<String>,
    pub mistakes: Vec<String>,
}

impl AuthorsMetrics {
    /// Prometheus drops a whole scrape for one name that is malformed or comes twice.
    pub fn register(&mut self, name: &str, help: &str, metric: impl Metric) {
        const OURS: [&str; 5] =
            ["reconcilia_", "controller_runtime_", "workqueue_", "rest_client_", "leader_election_"];
        let is_well_formed = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_' || it == ':');
        if !is_well_formed {
            self.mistakes.push(format!("{name:?} is no name for a metric; use letters, digits and underscores"));
        } else if let Some(prefix) = OURS.iter().find(|prefix| name.starts_with(**prefix)) {
            self.mistakes.push(format!("the metric {name} starts with {prefix}, which is kept for the runtime's"));
        } else if self.names.iter().any(|other| other == name) {
            self.mistakes.push(format!("the metric {name} is registered twice"));
        }
        self.names.push(name.into());
        self.registry.register(name, help.replace('\\', "\\\\").replace('\n', " "), metric);
    }
}

pub(crate) struct Metrics {
    registry: Registry,
    authors: Registry,
    pub requests: Counters<2>,
    pub passes: Counters<2>,
    pub errors: Counters<1>,
    pub terminal_errors: Counters<1>,
    pub pass_time: Timings,
    pub active_workers: Gauges<1>,
    pub max_workers: Gauges<1>,
    pub queue_depth: Gauges<1>,
    pub queue_adds: Counters<1>,
    pub queue_retries: Counters<1>,
    pub queue_time: Timings,
    pub work_time: Timings,
    pub leader: Gauges<1>,
    pub nodes: Counters<3>,
    pub swept: Counters<1>,
    pub ticks: Counters<3>,
    pub cached: Gauges<1>,
    pub restores: Counter,
    pub failing_watches: Gauges<1>,
    pub denials: Gauge,
    pub troubled: Gauges<2>,
    pub oldest_teardown: Gauges<1>,
    pub slow_jobs: Gauges<1>,
    pub deferred_retries: Counter,
    pub waiting_namespaces: Gauge,
    pub held_buckets: Gauges<1>,
    pub unheld_buckets: Gauges<1>,
    pub handover_time: Timings,
    #[cfg(feature = "webhooks")]
    pub webhooks: WebhookMetrics,
}

/// They show only once they have a sample.
#[cfg(feature = "webhooks")]
pub(crate) struct WebhookMetrics {
    pub requests: Counters<2>,
    pub time: Timings,
    pub in_flight: Gauges<1>,
    pub problems: Gauges<1>,
    pub unmigrated: Gauges<1>,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, metric: M, name: &str, help: &str) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let timings = || -> Timings {
            Family::new_with_constructor(|| Histogram::new([0.001, 0.005, 0.025, 0.1, 0.25, 1., 2.5, 10., 30., 120.]))
        };
        let mut registry = Registry::default();
        let r = &mut registry;
        Self {
            requests: add(r, Family::default(), "rest_client_requests", "Requests to the API server"),
            passes: add(r, Family::default(), "controller_runtime_reconcile", "Passes, by result"),
            errors: add(r, Family::default(), "controller_runtime_reconcile_errors", "Failed passes"),
            terminal_errors: add(
                r,
                Family::default(),
                "controller_runtime_terminal_reconcile_errors",
                "Stalled passes",
            ),
            pass_time: add(r, timings(), "controller_runtime_reconcile_time_seconds", "Length of a pass"),
            active_workers: add(r, Family::default(), "controller_runtime_active_workers", "Lanes at work"),
            max_workers: add(r, Family::default(), "controller_runtime_max_concurrent_reconciles", "Bound on lanes"),
            queue_depth: add(r, Family::default(), "workqueue_depth", "Lanes that wait for a worker"),
            queue_adds: add(r, Family::default(), "workqueue_adds", "Lanes put in the queue"),
            queue_retries: add(r, Family::default(), "workqueue_retries", "Retries after a failure"),
            queue_time: add(r, timings(), "workqueue_queue_duration_seconds", "Wait for a worker"),
            work_time: add(r, timings(), "workqueue_work_duration_seconds", "Time on a worker"),
            leader: add(r, Family::default(), "leader_election_master_status", "1 while this replica leads"),
            nodes: add(r, Family::default(), "reconcilia_nodes", "Node outcomes, by state"),
            swept: add(r, Family::default(), "reconcilia_swept", "Orphans that the sweep removed"),
            ticks: add(r, Family::default(), "reconcilia_timer_ticks", "Timer ticks, by result"),
            cached: add(r, Family::default(), "reconcilia_cache_objects", "Objects in the caches"),
            restores: add(r, Counter::default(), "reconcilia_restores", "Restores of etcd that were noticed"),
            failing_watches: add(r, Family::default(), "reconcilia_failing_watches", "Watches that fail"),
            denials: add(r, Gauge::default(), "reconcilia_missing_permissions", "Permissions lately found missing"),
            troubled: add(r, Family::default(), "reconcilia_troubled_primaries", "Primaries in trouble, by cause"),
            oldest_teardown: add(
                r,
                Family::default(),
                "reconcilia_oldest_teardown_seconds",
                "Longest wait for our finalizer",
            ),
            slow_jobs: add(r, Family::default(), "reconcilia_slow_jobs", "Lanes that wait for a slow request"),
            deferred_retries: add(r, Counter::default(), "reconcilia_deferred_retries", "Retries that were put off"),
            waiting_namespaces: add(r, Gauge::default(), "reconcilia_waiting_namespaces", "Namespaces in teardown"),
            held_buckets: add(r, Family::default(), "reconcilia_held_buckets", "Buckets that this replica works on"),
            unheld_buckets: add(r, Family::default(), "reconcilia_unheld_buckets", "Buckets that no member holds"),
            handover_time: add(r, timings(), "reconcilia_handover_seconds", "Time of each step of a handover"),
            #[cfg(feature = "webhooks")]
            webhooks: WebhookMetrics {
                requests: add(r, Family::default(), "controller_runtime_webhook_requests", "Reviews, by their code"),
                time: add(r, timings(), "controller_runtime_webhook_latency_seconds", "Length of a review"),
                in_flight: add(r, Family::default(), "controller_runtime_webhook_requests_in_flight", "Open reviews"),
                problems: add(r, Family::default(), "reconcilia_webhook_problems", "Faults of certificates and set-up"),
                unmigrated: add(r, Family::default(), "reconcilia_unmigrated_objects", "Objects left to migrate"),
            },
            registry,
            authors: Registry::default(),
        }
    }

    pub fn with(self, authors: AuthorsMetrics) -> Self {
        Self { authors: authors.registry, ..self }
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        // Writing to a String cannot fail, but an author's own encoder can, and then the rest is served without it.
        if encode_registry(&mut text, &self.authors).is_err() {
            text.clear();
        }
        let _ = encode(&mut text, &self.registry);
        text
    }
}
