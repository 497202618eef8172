//! Metrics for Prometheus.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::http::StatusCode;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry as MetricRegistry;
use siskin_runtime::{Finish, Registry, Summary, Totals};

pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;
/// The upper bounds of the buckets for the time to the first token, in seconds.
const BUCKETS: [f64; 8] = [0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0];

pub struct Metrics {
    all: MetricRegistry,
    requests: Family<[(&'static str, &'static str); 1], Counter>,
    refusals: Family<[(&'static str, u16); 1], Counter>,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    embeddings: Counter,
    embedded_tokens: Counter,
    decode_seconds: Counter<f64, AtomicU64>,
    first_token_seconds: Histogram,
}

pub fn finish_name(finish: &Finish) -> &'static str {
    match finish {
        Finish::EndOfTurn | Finish::StopString(_) => "stop",
        Finish::Calls => "tool_calls",
        Finish::MaxTokens | Finish::ContextFull => "length",
        Finish::Abandoned => "cancelled",
        Finish::Failed(_) | Finish::Unenforceable(_) | Finish::OutOfMemory(_) => "error",
    }
}

impl Metrics {
    pub fn new(registry: Arc<Registry>) -> Self {
        fn add<M>(all: &mut MetricRegistry, name: &str, help: &str) -> M
        where
            M: prometheus_client::registry::Metric + Clone + Default,
        {
            let metric = M::default();
            all.register(name, help, metric.clone());
            metric
        }

        let mut all = MetricRegistry::with_prefix("siskin");
        all.register_collector(Box::new(EngineMetrics(registry)));
        let first_token_seconds = Histogram::new(BUCKETS);
        let help = "Time from a prepared request to its first token";
        all.register("first_token_seconds", help, first_token_seconds.clone());
        Self {
            requests: add(&mut all, "requests", "Answers, by how they ended"),
            refusals: add(&mut all, "refusals", "Requests that were refused, by status"),
            prompt_tokens: add(&mut all, "prompt_tokens", "Tokens in prompts, cached or not"),
            cached_tokens: add(&mut all, "cached_tokens", "Tokens in prompts that were reused"),
            generated_tokens: add(&mut all, "generated_tokens", "Tokens sampled"),
            embeddings: add(&mut all, "embeddings", "Texts that were embedded"),
            embedded_tokens: add(&mut all, "embedded_tokens", "Tokens in those texts"),
            decode_seconds: add(&mut all, "decode_seconds", "Time after first tokens, summed"),
            first_token_seconds,
            all,
        }
    }

    pub fn count_answer(&self, summary: &Summary) {
        self.requests.get_or_create(&[("finish", finish_name(&summary.finish))]).inc();
        self.prompt_tokens.inc_by(summary.prompt_tokens as u64);
        self.cached_tokens.inc_by(summary.reuse.tokens as u64);
        self.generated_tokens.inc_by(summary.generated_tokens as u64);
        self.decode_seconds.inc_by(summary.decode_time.as_secs_f64());
        if summary.generated_tokens > 0 {
            let time = summary.wait_time + summary.prefill_time;
            self.first_token_seconds.observe(time.as_secs_f64());
        }
    }

    pub fn count_embeddings(&self, texts: usize, tokens: usize) {
        self.embeddings.inc_by(texts as u64);
        self.embedded_tokens.inc_by(tokens as u64);
    }

    pub fn count_refusal(&self, status: StatusCode) {
        self.refusals.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.all).expect("a string takes any text");
        text
    }
}

/// What the runtime counts by itself, read at each scrape.
struct EngineMetrics(Arc<Registry>);

impl fmt::Debug for EngineMetrics {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("EngineMetrics")
    }
}

impl Collector for EngineMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (Totals { scheduler: stats, traffic }, memory) =
            (self.0.totals(), self.0.ledger.balance());
        let (running, waiting, cache) = (stats.running as u64, stats.waiting as u64, stats.cache);
        let gauges = [
            ("requests_running", running, "Requests in a slot, background prefills included."),
            ("requests_waiting", waiting, "Requests that wait for a slot."),
            ("prompt_cache_memory_bytes", cache.memory_bytes, "Cached KV outside the slots."),
            ("prompt_cache_disk_bytes", cache.disk_bytes, "The prompt cache on disk."),
            ("memory_reserved_bytes", memory.reserved, "For connections, requests and jobs."),
            ("memory_reserved_peak_bytes", memory.peak, "The most that was reserved at once."),
            ("memory_capacity_bytes", memory.capacity, "The most that can be reserved."),
            ("memory_borrowed_bytes", memory.reclaimed, "Weights evicted for reservations."),
        ];
        let mut counters = vec![
            ("drafted_tokens", stats.drafted, "Drafted tokens that were verified."),
            ("accepted_tokens", stats.accepted, "Those that were right."),
            ("prompt_cache_written_bytes", cache.written_bytes, "Written to the prompt cache."),
            ("prompt_cache_failures", cache.failures, "Its files that failed a read or a write."),
        ];
        if let Some(traffic) = traffic {
            counters.extend([
                ("expert_uses", traffic.experts.uses, "Experts that steps needed."),
                ("expert_misses", traffic.experts.misses, "Those that were read from disk."),
                ("weights_read_bytes", traffic.total().read_bytes, "Weights read from disk."),
            ]);
        }

        let mut write = |name, help, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        for (name, value, help) in gauges {
            write(name, help, &ConstGauge::new(value as i64))?;
        }
        for (name, value, help) in counters {
            write(name, help, &ConstCounter::new(value))?;
        }
        Ok(())
    }
}
