//! The metrics in Prometheus's text format.

use super::{Histogram, ModelMetrics, RequestMetrics};
use crate::spec::ModelKey;

pub fn render(requests: &RequestMetrics, models: &[(&ModelKey, &ModelMetrics)]) -> String {
    let labels = |key: &ModelKey| {
        let name = key.name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        format!("model=\"{name}\",version=\"{}\"", key.version)
    };
    let mut page =
        Page { text: String::new(), models: models.iter().map(|(key, model)| (labels(key), *model)).collect() };

    let runs = models.iter().map(|(_, model)| model.runs.get()).sum();
    let run_nanos: u64 = models.iter().map(|(_, model)| model.run_nanos.get()).sum();
    for (name, help, value) in [
        ("pd_query_request_success_total", "Requests answered.", requests.successes.get()),
        ("pd_query_request_failure_total", "Requests that got an error.", requests.failures.get()),
        ("pd_query_request_duration_us_total", "Microseconds spent on requests.", requests.nanos.get() / 1000),
        ("pd_inference_count_total", "Engine runs that succeeded.", runs),
        ("pd_inference_duration_us_total", "Microseconds of engine runs that succeeded.", run_nanos / 1000),
    ] {
        page.head(name, "counter", help);
        page.text += &format!("{name}{{model=\"general\",version=\"0\"}} {value}\n");
    }

    page.head("oarlock_cache_hits_total", "counter", "Requests answered from the request cache.");
    page.text += &format!("oarlock_cache_hits_total {}\n", requests.cache_hits.get());
    page.head("oarlock_refusals_total", "counter", "Requests that the server refused, by reason.");
    for (reason, count) in requests.refused.read() {
        page.text += &format!("oarlock_refusals_total{{reason=\"{reason}\"}} {count}\n");
    }

    page.histograms("oarlock_model_latency_seconds", "Time from joining the queue to the answer.", |m| &m.latency);
    page.histograms("oarlock_model_queue_seconds", "Time spent waiting for a runtime thread.", |m| &m.queue_time);
    page.histograms("oarlock_model_batch_size", "Rows or sequences in a batch.", |m| &m.batch_size);
    page.counters("oarlock_model_batches_total", "Batches, by why they closed.", "reason", |m| m.closed.read());
    page.counters("oarlock_model_refusals_total", "Requests that did not run.", "reason", |m| m.dropped.read());
    page.counters("oarlock_model_reloads_total", "Reloads, by result.", "result", |m| m.reloads.read());
    page.counters("oarlock_model_runs_total", "Engine runs, and reruns after a failed batch.", "kind", |m| {
        vec![("success", m.runs.get()), ("rerun", m.reruns.get())]
    });
    page.text
}

struct Page<'a> {
    text: String,
    models: Vec<(String, &'a ModelMetrics)>,
}

impl Page<'_> {
    fn head(&mut self, name: &str, kind: &str, help: &str) {
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }

    fn counters(&mut self, name: &str, help: &str, label: &str, read: fn(&ModelMetrics) -> Vec<(&'static str, u64)>) {
        self.head(name, "counter", help);
        for (labels, model) in &self.models {
            for (value, count) in read(model) {
                self.text += &format!("{name}{{{labels},{label}=\"{value}\"}} {count}\n");
            }
        }
    }

    fn histograms(&mut self, name: &str, help: &str, read: fn(&ModelMetrics) -> &Histogram) {
        self.head(name, "histogram", help);
        for (labels, model) in &self.models {
            let buckets = read(model).cumulative();
            for (bound, count) in &buckets {
                self.text += &format!("{name}_bucket{{{labels},le=\"{bound}\"}} {count}\n");
            }
            let (sum, count) = (read(model).total(), buckets[buckets.len() - 1].1);
            self.text += &format!("{name}_sum{{{labels}}} {sum}\n{name}_count{{{labels}}} {count}\n");
        }
    }
}
