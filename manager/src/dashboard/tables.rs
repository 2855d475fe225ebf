//! The tables of jobs, leases and GPUs, one page at a time.

use std::cmp::Reverse;
use std::collections::HashMap;

use ebbtide_proto::Word;
use ebbtide_proto::v1;
use ebbtide_scheduler::{Instant, JobId};
use itertools::Itertools;
use prost_types::Timestamp;
use serde_json::{Value, json};
use tonic::Status;

use super::observer::{Observer, Picture, Spending};
use super::timeline::seconds;
use crate::api::wire;

const PAGE: usize = 16;
/// No name is longer.
const MAX_FILTER_CHARS: usize = 256;
/// Of a job's past segments, and of its planned ones.
const MAX_SEGMENTS: usize = 500;

#[derive(Default)]
pub struct Selection {
    pub jobs: Choice,
    pub gpus: Choice,
    pub leases: Choice,
}

/// Which rows of a table a viewer wants.
#[derive(Default)]
pub struct Choice {
    /// In lower case. A row must have them all.
    words: Vec<String>,
    page: usize,
}

impl Selection {
    pub fn from_query(query: &str) -> Self {
        let mut selection = Self::default();
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            let (table, is_page) =
                key.strip_suffix("_page").map_or((&*key, false), |it| (it, true));
            let choice = match table {
                "jobs" => &mut selection.jobs,
                "gpus" => &mut selection.gpus,
                "leases" => &mut selection.leases,
                _ => continue,
            };
            if is_page {
                choice.page = value.parse::<usize>().unwrap_or_default().saturating_sub(1);
            } else {
                let filter = value.chars().take(MAX_FILTER_CHARS).collect::<String>();
                choice.words = filter.split_whitespace().map(str::to_lowercase).collect();
            }
        }
        selection
    }
}

struct Page<T> {
    items: Vec<T>,
    number: usize,
    total: usize,
}

impl Choice {
    fn apply<T>(&self, all: impl Iterator<Item = T>, text: impl Fn(&T) -> String) -> Page<T> {
        self.page_of(all.filter(|item| self.matches(|| text(item))).collect())
    }

    fn matches(&self, text: impl Fn() -> String) -> bool {
        self.words.is_empty() || {
            let text = text().to_lowercase();
            self.words.iter().all(|word| text.contains(word))
        }
    }

    /// A page beyond the last is the last.
    fn page_of<T>(&self, matching: Vec<T>) -> Page<T> {
        let total = matching.len();
        let number = self.page.min(total.saturating_sub(1) / PAGE);
        Page { items: matching.into_iter().skip(number * PAGE).take(PAGE).collect(), number, total }
    }
}

impl<T> Page<T> {
    fn with_rows(&self, rows: Vec<Value>) -> Value {
        json!({ "page": self.number, "skipped": self.number * PAGE, "total": self.total, "rows": rows })
    }
}

/// Broken promises come first, then the other live jobs, oldest first, and then the last to end.
pub async fn jobs(
    observer: &Observer,
    picture: &Picture,
    choice: &Choice,
) -> Result<Value, Status> {
    let ordered = picture.jobs.iter().sorted_by_key(|job| match job.ended_at {
        None => (u8::from(job.promise() != v1::Promise::Broken), None, job.id),
        Some(at) => (2, Some(Reverse(wire::instant(at))), u64::MAX - job.id),
    });
    let text = |job: &v1::Job| format!("{} {} {}", job.id, job.full_name(), job.state().word());
    let recent = ordered.filter(|job| choice.matches(|| text(job))).map(|job| JobId(job.id));
    let (older, is_cut) = match choice.words.is_empty() {
        true => (Vec::new(), picture.omits_jobs),
        false => observer.search(&choice.words).await?,
    };
    let page = choice.page_of(recent.chain(older).unique().collect());

    let stored = observer.store.jobs(&page.items).await?;
    let stored = stored.into_iter().map(|job| observer.stored().describe(job)).collect_vec();
    let known: HashMap<_, _> = stored.iter().chain(&picture.jobs).map(|it| (it.id, it)).collect();
    let shown = page.items.iter().filter_map(|id| known.get(&id.0).copied()).collect_vec();
    let reasons = observer.reasons(&shown).await?;
    let from = picture.at - observer.context.config().day();
    let mut rows = Vec::new();
    for (job, reason) in shown.iter().zip(reasons) {
        let submitted = job.submitted_at.map_or(Instant::DAWN, wire::instant);
        let ended = job.ended_at.map_or(picture.at, wire::instant);
        let usage = observer.store.usage_of(JobId(job.id), submitted, ended).await?;
        let spending = Spending::from(picture.pricing.total(usage));
        let past = observer.stored().segments_of(JobId(job.id), from).await?;
        let planned = picture.planned.iter().filter(|segment| segment.job == job.id);
        rows.push(json!({
            "id": job.id,
            "name": job.full_name(),
            "state": job.state().word(),
            "size": job.size,
            "sizes": job.sizes.map(|sizes| [sizes.min, sizes.max]),
            "fraction_done": job.fraction_done,
            "counts_steps": job.total_steps.is_some(),
            "deadline": time(job.deadline),
            "promise": job.promise().word(),
            "expected_finish": time(job.expected_finish),
            "ended": time(job.ended_at),
            "spending": spending,
            "reason": reason,
            "past": past.iter().tail(MAX_SEGMENTS).map(segment).collect_vec(),
            "planned": planned.take(MAX_SEGMENTS).map(segment).collect_vec(),
        }));
    }
    let mut table = page.with_rows(rows);
    table["is_cut"] = is_cut.into();
    Ok(table)
}

/// Those that have not ended come first, and the newest among them.
pub fn leases(leases: &[v1::Lease], choice: &Choice) -> Value {
    let page =
        choice.apply(leases.iter().rev(), |it| format!("{} {} {}", it.id, it.pool, it.state));
    let rows = page.items.iter().map(|lease| {
        json!({
            "id": lease.id,
            "pool": lease.pool,
            "gpus": lease.gpus,
            "type": lease.gpu_type,
            "state": lease.state.to_lowercase(),
            "nodes": lease.nodes,
            "started": time(lease.started_at),
            "expected_start": time(lease.expected_start),
            "billed": lease.billed.map(|billed| billed.seconds),
            "reason": if lease.fault.is_empty() { &lease.reason } else { &lease.fault },
        })
    });
    page.with_rows(rows.collect())
}

/// Those in trouble come first.
pub fn gpus(nodes: &[v1::Node], choice: &Choice) -> Value {
    let all = nodes.iter().flat_map(|node| {
        let devices = node.devices.iter().enumerate();
        devices.filter_map(move |(index, it)| Some((node, index, it, it.device.as_ref()?)))
    });
    let ordered = all.sorted_by_key(|(node, _, _, device)| {
        device.fault.is_empty() && node.state() != v1::NodeState::Silent
    });
    let page = choice.apply(ordered, |&(node, _, booked, device)| {
        format!("{} {} {}", node.name, device.gpu_type, device_state(node, booked, device))
    });
    let rows = page.items.iter().map(|&(node, index, booked, device)| {
        // What a silent node last showed says nothing about the present.
        let readings = device.readings.as_ref().filter(|_| node.state() != v1::NodeState::Silent);
        json!({
            "node": node.name,
            "index": index,
            "type": device.gpu_type,
            "is_simulated": device.kind() == v1::DeviceKind::Simulated,
            "state": device_state(node, booked, device),
            "note": if device.fault.is_empty() { &booked.withheld } else { &device.fault },
            "jobs": booked.jobs,
            "utilization": readings.and_then(|it| it.utilization_percent),
            "memory_used": readings.and_then(|it| it.memory_used_mib),
            "memory_total": device.memory_total_mib,
            "watts": readings.and_then(|it| it.watts),
            "assumed_watts": booked.assumed_watts,
        })
    });
    page.with_rows(rows.collect())
}

fn device_state(node: &v1::Node, booked: &v1::BookedDevice, device: &v1::Device) -> &'static str {
    match node.state() {
        v1::NodeState::Silent => "silent",
        _ if !device.fault.is_empty() => "faulty",
        _ if !booked.jobs.is_empty() => "busy",
        v1::NodeState::Drained => "drained",
        _ if !booked.withheld.is_empty() => "withheld",
        _ => "idle",
    }
}

fn segment(segment: &v1::Stretch) -> Value {
    json!([time(segment.start), time(segment.end), segment.size])
}

fn time(timestamp: Option<Timestamp>) -> Option<f64> {
    timestamp.map(wire::instant).map(seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_of_rows_are_filtered_and_sent_a_page_at_a_time() {
        let pick = |query| Selection::from_query(query).jobs.apply(0..5000, |n| format!("Job {n}"));
        assert_eq!(pick("jobs_page=2").items, (PAGE..2 * PAGE).collect_vec());
        assert_eq!(pick("jobs=499++JOB").total, 15);
        assert_eq!(pick("jobs_page=18446744073709551615").items.last(), Some(&4999));
        assert_eq!(pick("jobs=%FF&jobs_page=-1").total, 0);
    }
}
