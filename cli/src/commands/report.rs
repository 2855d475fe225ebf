//! `ebbtide report`

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::v1::{self, GetUsageRequest};
use ebbtide_report::{
    Allowance, Asked, Grain, Held, HeldNode, JobRecord, JobState, LimitUnit, Record, Report,
    RestrictionLine,
};
use ebbtide_scheduler::cluster::HostRating;
use ebbtide_scheduler::energy::{Account, PERIOD, Usage, UsageRow};
use ebbtide_scheduler::{Instant, Interval, JobId, Signal, SignalUnit, Span, Watts};
use itertools::Itertools;
use jiff::tz::TimeZone;

use super::Global;
use crate::failure::WrongCall;
use crate::output::{self, Facts, Table};
use crate::source::Source;
use crate::time::{self, When, from_wire, to_wire};
use crate::{client, job};

/// Show the nodes' energy, cost, CO2 and deadlines, by job, project or period
///
/// It compares them with Slurm with power saving.
/// Energy is booked by the quarter of an hour, so the times are widened to whole quarters. Periods
/// follow this machine's time zone, or TZ.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ebbtide report --from 7d --by day
  ebbtide report --from 2030-01-01 --until 2030-02-01 --csv
  ebbtide report --html report.html")]
pub struct Args {
    /// Start here, such as 7d (ago), monday or 2030-01-01 [default: the first record]
    #[arg(long, value_name = "WHEN")]
    from: Option<When>,
    /// End here [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<When>,
    /// What each row stands for
    #[arg(long, value_enum, default_value_t = By::Job)]
    by: By,
    /// Print the rows as CSV
    #[arg(long)]
    csv: bool,
    /// Also write one page with charts, which needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    Job,
    Project,
    Hour,
    Day,
    Week,
    Month,
}

impl By {
    fn grain(self) -> Option<Grain> {
        match self {
            Self::Job | Self::Project => None,
            Self::Hour => Some(Grain::Hour),
            Self::Day => Some(Grain::Day),
            Self::Week => Some(Grain::Week),
            Self::Month => Some(Grain::Month),
        }
    }
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    if args.csv && global.json {
        return Err(WrongCall("--csv and --json exclude each other; choose one".into()).into());
    }
    let [from, until] = [&args.from, &args.until].map(|when| when.as_ref().map(When::past));
    let [first, last] = [from.unwrap_or(Instant::DAWN), until.unwrap_or_else(time::now)];
    if last <= first {
        let [first, last] = [first, last].map(time::local);
        let message = format!("the report would start on {first} and end on {last}; move --from");
        return Err(WrongCall(message).into());
    }
    let record =
        client::block_on(async { fetch(&mut Source::open(global).await?, from, until).await })?;
    let grain = args.by.grain();
    let report = Report::observed(record, grain, TimeZone::system());

    if let Some(file) = &args.html {
        std::fs::write(file, report.html())
            .with_context(|| format!("cannot write the page to {}", file.display()))?;
    }
    if global.json {
        output::json(&report)?;
    } else if args.csv {
        let mut csv = Vec::new();
        match args.by {
            By::Job => report.write_job_csv(&mut csv)?,
            By::Project => report.write_project_csv(&mut csv)?,
            _ => report.write_period_csv(&mut csv)?,
        }
        output::print(String::from_utf8_lossy(&csv).trim_end_matches('\n'))?;
    } else {
        let rows = match args.by {
            By::Job => report.job_table(),
            By::Project => report.project_table(),
            _ => report.period_table(),
        };
        output::print(text(&report, rows))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn text(report: &Report, rows: ebbtide_report::Table) -> String {
    if report.periods.is_empty() {
        return "No energy has been recorded for this time.".into();
    }
    let mut facts = Facts::default();
    for headline in report.headlines() {
        facts.add(headline.label, format!("{} ({})", headline.value, headline.detail));
    }
    let shown = |rows: Option<ebbtide_report::Table>| rows.map(|it| Table::from(it).to_string());
    let tables = [
        shown(Some(rows)),
        report.verdict(),
        shown(report.comparison_table()),
        shown(report.saving_table()),
        shown(report.restriction_table()),
    ];
    let tables = tables.into_iter().flatten().join("\n\n");
    let notes = report.notes.iter().map(|note| format!("- {note}")).join("\n");
    format!("{}\n\n{facts}\n\n{tables}\n\n{notes}", report.title())
}

/// What is on record, widened to whole periods of the ledger.
pub async fn fetch(
    source: &mut Source,
    from: Option<Instant>,
    until: Option<Instant>,
) -> anyhow::Result<Record> {
    let from = from.map(|from| from.floor(PERIOD));
    let until = until.map(|until| (until + PERIOD - Span::from_millis(1)).floor(PERIOD));
    let request = GetUsageRequest { from: from.map(to_wire), until: until.map(to_wire) };
    let used = source.usage(request).await?;
    Ok(record(used, from, until.unwrap_or(Instant::NEVER).min(source.now())))
}

pub fn record(used: v1::GetUsageResponse, from: Option<Instant>, until: Instant) -> Record {
    let asked: HashMap<_, _> = used.asked.iter().map(|it| (it.job, asked(it))).collect();
    let usage = used.usage.iter().filter_map(usage_row).collect_vec();
    let jobs = used
        .jobs
        .iter()
        .filter_map(|job| job_record(job, asked.get(&job.id).copied(), until))
        .collect_vec();
    let first_period = usage.iter().map(|row| row.period).min().or(from).unwrap_or(until);
    // A young instance has no use for the part of its first period in which it did not exist.
    let first_event = jobs.iter().map(|job| job.submitted).chain(used.first_seen.map(from_wire));
    let born = first_event.min().filter(|born| born.floor(PERIOD) == first_period);
    // Without a node of its own, an instance uses nothing while its first jobs wait.
    let waited_from = jobs.iter().map(|job| job.submitted).fold(Instant::NEVER, Instant::min);
    let from = born.unwrap_or(first_period).min(waited_from.max(from.unwrap_or(Instant::DAWN)));
    let held = used.stretches.iter().filter_map(|stretch| {
        let (start, end) = (from_wire(stretch.start?), stretch.end.map_or(until, from_wire));
        Some(Held {
            job: JobId(stretch.job),
            start,
            end,
            gpu_type: stretch.gpu_type.as_str().into(),
            gpus: stretch.gpus,
        })
    });
    Record {
        from,
        until,
        simulated: used.simulated,
        gpus: used.most_gpus,
        usage,
        jobs,
        held: held.collect(),
        nodes: used.nodes.iter().filter_map(held_node).collect(),
        allowances: used.allowances.iter().filter_map(allowance).collect(),
        demand_charge: used.demand_charge,
        is_one_bill: false,
        restrictions: used.restrictions.iter().filter_map(restriction_line).collect(),
        price: signal(SignalUnit::PerMwh(used.currency.clone()), &used.price),
        carbon: signal(SignalUnit::GramsPerKwh, &used.carbon),
        currency: Some(used.currency).filter(|currency| !currency.is_empty()),
    }
}

fn asked(job: &v1::AskedJob) -> Asked {
    let &v1::AskedJob { gpus, least_gpus, time, unlimited_time, unlimited_draw, .. } = job;
    Asked { gpus, least_gpus, time, unlimited_time, unlimited_draw }
}

fn held_node(node: &v1::HeldNode) -> Option<HeldNode> {
    let span = |length| std::time::Duration::try_from(length).ok().map(Span::from);
    Some(HeldNode {
        machine: node.machine.clone(),
        gpu_type: node.gpu_type.as_str().into(),
        gpus: node.gpus,
        start: from_wire(node.start?),
        end: from_wire(node.end?),
        wait: node.wait.and_then(span),
        idle: Watts(node.idle_watts),
        host: HostRating {
            watts: Watts(node.host_watts),
            asleep: Watts(node.asleep_watts),
            wake: node.wake.and_then(span).unwrap_or_default(),
            sleep_after: node.sleep_after.and_then(span),
            is_estimate: node.host_is_estimate,
        },
        is_granted: node.is_granted,
        is_open: node.is_open,
    })
}

fn allowance(allowance: &v1::Allowance) -> Option<Allowance> {
    let by_type = allowance.gpus_by_type.iter();
    Some(Allowance {
        start: from_wire(allowance.start?),
        end: from_wire(allowance.end?),
        gpus: allowance.gpus,
        gpus_by_type: by_type.map(|(name, &gpus)| (name.as_str().into(), gpus)).collect(),
        watts: allowance.watts.map(Watts),
        site_watts: allowance.site_watts.map(Watts),
        held_gpus: allowance.held_gpus,
    })
}

fn usage_row(row: &v1::Usage) -> Option<UsageRow> {
    Some(UsageRow {
        period: from_wire(row.start?),
        account: row.job.map_or(Account::Idle, |id| Account::Job(JobId(id))),
        during: None,
        usage: Usage {
            measured_kwh: row.measured_kwh,
            estimated_kwh: row.estimated_kwh,
            host_kwh: row.host_kwh,
            gpu_seconds: row.gpu_seconds,
            cost: row.cost,
            co2_kg: row.co2_kg,
            kwh_without_price: row.unpriced_kwh,
            kwh_without_carbon: row.kwh_without_carbon,
        },
    })
}

fn job_record(job: &v1::Job, asked: Option<Asked>, until: Instant) -> Option<JobRecord> {
    Some(JobRecord {
        id: JobId(job.id),
        name: job.full_name(),
        project: output::given(&job.project).map(Into::into),
        state: match job.state() {
            v1::JobState::Queued | v1::JobState::Unspecified => JobState::Queued,
            v1::JobState::Running => JobState::Running,
            v1::JobState::Paused => JobState::Paused,
            v1::JobState::Succeeded => JobState::Succeeded,
            v1::JobState::Failed => JobState::Failed,
            v1::JobState::Cancelled => JobState::Cancelled,
        },
        submitted: from_wire(job.submitted_at?),
        eligible: job.eligible_at.map_or(until, from_wire),
        ended: job.ended_at.filter(|_| job::has_ended(job)).map(from_wire),
        deadline: job.deadline.map(from_wire),
        asked,
    })
}

fn restriction_line(record: &v1::Compliance) -> Option<RestrictionLine> {
    let restriction = record.restriction.as_ref()?;
    let (limit, unit) = match restriction.limit? {
        v1::restriction::Limit::Gpus(gpus) => (gpus.into(), LimitUnit::Gpus),
        v1::restriction::Limit::Watts(watts) => (watts, LimitUnit::Watts),
        v1::restriction::Limit::SiteWatts(watts) => (watts, LimitUnit::SiteWatts),
    };
    let time = |at| from_wire(at).floor(Span::from_secs(1)).timestamp();
    Some(RestrictionLine {
        id: restriction.id,
        file: output::given(&restriction.file).map(Into::into),
        unit,
        limit,
        start: time(record.start?),
        end: time(record.end?),
        seconds: record.seconds,
        seconds_observed: record.seconds_observed,
        seconds_above: record.seconds_above,
        peak: record.peak,
        mean: record.mean,
        estimated: record.estimated,
    })
}

fn signal(unit: SignalUnit, intervals: &[v1::Interval]) -> Option<Signal> {
    let published = intervals.iter().filter(|interval| !interval.estimated).filter_map(|it| {
        Some(Interval { start: from_wire(it.start?), end: from_wire(it.end?), value: it.value })
    });
    Signal::new(unit, published.collect()).ok().filter(|signal| signal.coverage().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_starts_when_its_first_job_began_to_wait_but_not_before_it_was_asked_to() {
        let hour = |number: i64| Instant::from_secs(number * 3600);
        let used = v1::GetUsageResponse {
            jobs: vec![v1::Job { submitted_at: Some(to_wire(hour(2))), ..<_>::default() }],
            usage: vec![v1::Usage { start: Some(to_wire(hour(9))), ..<_>::default() }],
            ..<_>::default()
        };
        let starts = [None, Some(1), Some(5)];
        let starts = starts.map(|from| record(used.clone(), from.map(hour), hour(12)).from);
        assert_eq!(starts, [2, 2, 5].map(hour));
    }
}
