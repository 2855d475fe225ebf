//! `ebbtide plan`

use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::v1::{self, GetPlanRequest, Job, Plan, Stretch};
use ebbtide_scheduler::{Instant, Interval, SignalUnit, Watts};
use itertools::Itertools;
use jiff::tz::TimeZone;
use serde::Serialize;
use serde_json::{Value, json};

use super::Global;
use crate::chart::{Chart, GUTTER};
use crate::client;
use crate::failure::WrongCall;
use crate::job::{self, JobJson, StretchJson};
use crate::output::{self, Number, Table};
use crate::time::{self, When, from_wire, rfc3339};

const CURVE_HEIGHT: usize = 4;
/// The JSON form has them all.
const JOBS_SHOWN: usize = 30;

/// Draw the coming signals, the budget and the jobs
///
/// Each job's line gives its number of GPUs, with ◆ at its deadline.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide plan\n  ebbtide plan --until 3d")]
pub struct Args {
    /// How far to look ahead [default: a day]
    #[arg(long, value_name = "WHEN")]
    until: Option<When>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let until = args.until.as_ref().map(When::coming);
    if let Some(until) = until.filter(|&until| until <= time::now()) {
        let past = time::local(until);
        let message = format!("--until is {past}, in the past; `ebbtide report` looks back");
        return Err(WrongCall(message).into());
    }
    let plan = client::block_on(async {
        let request = GetPlanRequest { until: until.map(time::to_wire) };
        Ok(global.control().await?.get_plan(request).await?.into_inner())
    })?;
    if global.json {
        output::json(&as_json(&plan))?;
    } else {
        let (from, until) = plan.from.zip(plan.until).context("the manager's plan has no times")?;
        let chart = Chart::new(from_wire(from), from_wire(until));
        output::print(drawing(&plan, chart, &TimeZone::system()))?;
        if !plan.jobs.is_empty() {
            output::print(format_args!("\n{}", job_table(&plan)))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn drawing(plan: &Plan, chart: Chart, zone: &TimeZone) -> String {
    let capacity = plan.capacity_gpus.iter().map(|interval| interval.value).fold(0.0, f64::max);
    let curves = [
        (format!("Price, {}", output::plain(&plan.price_unit)), &plan.price),
        (format!("Carbon, {}", SignalUnit::GramsPerKwh), &plan.carbon),
        (format!("Budget, of {}", output::count(capacity, "GPU")), &plan.budget_gpus),
    ];
    let mut lines = Vec::new();
    if plan.price.is_empty() && plan.carbon.is_empty() {
        lines.push("There is no signal to follow; add one with `ebbtide signal add FILE`.".into());
    }
    for (title, wire) in curves.into_iter().filter(|(_, wire)| !wire.is_empty()) {
        let estimates = intervals(wire.iter().filter(|interval| interval.estimated));
        let key = if estimates.is_empty() { "" } else { " (░ is estimated)" };
        lines.push(format!("{title}{key}"));
        lines.push(chart.curve(&intervals(wire), CURVE_HEIGHT, |it| estimates.contains(it)));
    }

    let limits = [
        ("GPUs", &plan.limit_gpus, (|gpus| gpus.to_string()) as fn(f64) -> String),
        ("power", &plan.limit_watts, |watts| Watts(watts).to_string().replace(' ', "")),
    ];
    let limits = limits.into_iter().filter(|(_, wire, _)| !wire.is_empty()).collect_vec();
    lines.extend((!limits.is_empty()).then(|| "Restricted to".into()));
    for (label, wire, name) in limits {
        lines.push(line(label, &bars(chart, &intervals(wire), name)));
    }

    lines.extend((!plan.jobs.is_empty()).then(|| "Jobs, in GPUs (◆ is the deadline)".into()));
    lines.extend(plan.jobs.iter().take(JOBS_SHOWN).map(|job| job_line(plan, job, chart)));
    lines.push(chart.axis(zone));
    lines.join("\n")
}

fn intervals<'a>(wire: impl IntoIterator<Item = &'a v1::Interval>) -> Vec<Interval> {
    let interval = |it: &v1::Interval| {
        Some(Interval { start: from_wire(it.start?), end: from_wire(it.end?), value: it.value })
    };
    wire.into_iter().filter_map(interval).collect()
}

fn stretches<'a>(plan: &'a Plan, job: &Job) -> impl Iterator<Item = &'a Stretch> {
    plan.stretches.iter().filter(|stretch| stretch.job == job.id)
}

fn job_line(plan: &Plan, job: &Job, chart: Chart) -> String {
    let held = stretches(plan, job).map(|stretch| Interval {
        start: stretch.start.map_or(Instant::DAWN, from_wire),
        end: stretch.end.map_or(Instant::NEVER, from_wire),
        value: stretch.gpus,
    });
    let mut cells = bars(chart, &held.collect_vec(), |gpus| gpus.to_string());
    if let Some(deadline) = job.deadline.map(from_wire)
        && let Some(column) =
            chart.columns().position(|(from, to)| from < deadline && deadline <= to)
    {
        cells[column] = '◆';
    }
    line(&job.id.to_string(), &cells)
}

/// A bar for each run of equal values, which starts with its value if there is room. A column
/// shows the value that lasts longest in it, so even the shortest interval leaves a mark.
fn bars(chart: Chart, intervals: &[Interval], name: fn(f64) -> String) -> Vec<char> {
    let values = chart.columns().map(|(from, until)| {
        let inside = intervals.iter().filter(|it| it.start < until && from < it.end);
        inside.max_by_key(|it| it.end.min(until) - it.start.max(from)).map(|it| it.value)
    });
    let bar = |(length, value): (usize, Option<f64>)| match value.map(name) {
        Some(name) if name.len() < length => format!("{name:━<length$}"),
        Some(_) => "━".repeat(length),
        None => " ".repeat(length),
    };
    values.dedup_with_count().map(bar).collect::<String>().chars().collect()
}

fn line(label: &str, cells: &[char]) -> String {
    format!("{label:>0$} │{1}", GUTTER - 2, String::from_iter(cells)).trim_end().into()
}

fn job_table(plan: &Plan) -> Table {
    let mut table = Table::new(["ID", "NAME", "NOW", "FINISH", "DEADLINE", ""]).numeric([0]);
    let brief = |at: Option<_>| output::or_dash(at.map(from_wire).map(time::brief));
    for job in plan.jobs.iter().take(JOBS_SHOWN) {
        table.row([
            job.id.to_string(),
            job.name.clone(),
            job::activity(job),
            brief(job.expected_finish),
            brief(job.deadline),
            job::promise(job).unwrap_or_default().into(),
        ]);
    }
    if plan.jobs.len() > JOBS_SHOWN {
        table.row([String::new(), format!("and {} more", plan.jobs.len() - JOBS_SHOWN)]);
    }
    table
}

#[derive(Serialize)]
struct PlannedJob<'a> {
    #[serde(flatten)]
    job: JobJson<'a>,
    planned: Vec<StretchJson<'a>>,
}

fn as_json(plan: &Plan) -> Value {
    let steps = |wire: &[v1::Interval]| {
        let step = |it: &v1::Interval| {
            let (start, end) = (rfc3339(it.start), rfc3339(it.end));
            json!({ "start": start, "end": end, "value": Number(it.value), "estimated": it.estimated })
        };
        wire.iter().map(step).collect_vec()
    };
    let by_job = plan.stretches.iter().into_group_map_by(|stretch| stretch.job);
    let jobs = plan.jobs.iter().map(|job| {
        let planned = by_job.get(&job.id).into_iter().flatten().copied().map_into().collect();
        PlannedJob { job: job.into(), planned }
    });
    json!({
        "from": rfc3339(plan.from),
        "until": rfc3339(plan.until),
        "price_unit": output::given(&plan.price_unit),
        "price": steps(&plan.price),
        "carbon": steps(&plan.carbon),
        "capacity_gpus": steps(&plan.capacity_gpus),
        "budget_gpus": steps(&plan.budget_gpus),
        "limit_gpus": steps(&plan.limit_gpus),
        "limit_watts": steps(&plan.limit_watts),
        "jobs": jobs.collect_vec(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minute(number: i64) -> Option<prost_types::Timestamp> {
        Some(time::to_wire(Instant::from_secs(number * 60)))
    }

    fn step(from: i64, until: i64, value: f64) -> v1::Interval {
        v1::Interval { start: minute(from * 60), end: minute(until * 60), value, estimated: false }
    }

    fn stretch(job: u64, from: i64, until: i64, gpus: f64) -> Stretch {
        Stretch { job, start: minute(from), end: minute(until), gpus, ..Stretch::default() }
    }

    fn draw(plan: &Plan) -> String {
        let chart = Chart { from: Instant::EPOCH, until: Instant::from_secs(86_400), width: 24 };
        drawing(plan, chart, &TimeZone::UTC)
    }

    #[test]
    fn limits_jobs_and_deadlines_line_up_under_the_signal() {
        let estimate = v1::Interval { estimated: true, ..step(18, 24, 50.0) };
        let plan = Plan {
            price_unit: "EUR/MWh".into(),
            price: vec![step(0, 6, 200.0), step(6, 18, 50.0), estimate],
            limit_watts: vec![step(0, 7, 20e3)],
            stretches: vec![
                stretch(7, 360, 600, 16.0),
                stretch(7, 600, 720, 2.0),
                stretch(8, 61, 62, 0.5),
            ],
            jobs: vec![
                Job { id: 7, deadline: minute(900), ..Job::default() },
                Job { id: 8, ..Job::default() },
            ],
            ..Plan::default()
        };
        let expected = [
            "Price, EUR/MWh (░ is estimated)",
            "     200 │██████",
            "         │██████",
            "         │██████",
            "       0 │██████████████████░░░░░░",
            "Restricted to",
            "   power │20.0kW━",
            "Jobs, in GPUs (◆ is the deadline)",
            "       7 │      16━━2━  ◆",
            "       8 │ ━",
            "         └┬───────────┬───────────",
            "     UTC  00:00       12:00",
        ];
        assert_eq!(draw(&plan), expected.join("\n"));
    }

    #[test]
    fn a_plan_without_a_signal_says_how_to_add_one() {
        assert!(draw(&Plan::default()).contains("ebbtide signal add"));
    }
}
