//! `ebbtide signal add` and `ebbtide signal list`

use anyhow::ensure;
use ebbtide_proto::v1::{
    AddSignalRequest, ListSignalsRequest, ListSignalsResponse, SignalFile, SignalSeries,
    SignalStatus,
};
use itertools::Itertools;
use prost_types::Timestamp;
use serde_json::{Value, json};

use super::{Global, Source};
use crate::client;
use crate::output::{self, Table};
use crate::time::{self, rfc3339};

pub fn add(source: &Source, global: &Global) -> anyhow::Result<()> {
    let base_name = source.file.file_name().filter(|_| !source.is_stdin());
    let request = AddSignalRequest {
        name: base_name.map_or_else(|| source.name(), |name| name.display().to_string()),
        content: source.bytes()?,
        series: source.series.clone(),
        timezone: source.timezone.iter().join(""),
        unit: source.unit.iter().join(""),
        date_order: source.date_order.iter().join(""),
        stamps: source.stamps.iter().join(""),
        interval: source.interval.iter().join(""),
    };
    let file = client::block_on(async {
        Ok(global.control().await?.add_signal(request).await?.into_inner())
    })?;
    ensure!(file.refusal.is_empty(), "{}: {}", source.name(), file.refusal);
    if global.json {
        return output::json(&file_json(&file));
    }
    for series in &file.series {
        output::print(output::plain(&format!("Added {}.", summary(series))))?;
    }
    file.warnings.iter().for_each(output::warn);
    Ok(())
}

pub fn list(global: &Global) -> anyhow::Result<()> {
    let ListSignalsResponse { signals, files, folder, .. } = client::block_on(async {
        Ok(global.control().await?.list_signals(ListSignalsRequest {}).await?.into_inner())
    })?;
    if global.json {
        let signals = signals.iter().map(status_json).collect_vec();
        let files = files.iter().map(file_json).collect_vec();
        return output::json(&json!({ "signals": signals, "files": files, "folder": folder }));
    }
    let in_force = match signals.is_empty() {
        true => "No signal is in force. Add one with `ebbtide signal add FILE`.".into(),
        false => signal_table(&signals).to_string(),
    };
    let files = (!files.is_empty()).then(|| file_table(&files).to_string());
    let folder = output::given(&folder).map(|path| format!("Watching {}", output::plain(path)));
    output::print([Some(in_force), files, folder].into_iter().flatten().format("\n\n"))
}

fn signal_table(signals: &[SignalStatus]) -> Table {
    let mut table = Table::new(["SIGNAL", "NOW", "COVERED FROM", "UNTIL"]);
    for signal in signals {
        let now = match signal.value_now {
            Some(value) if signal.stale => format!("{value:.2} {} (an estimate)", signal.unit),
            Some(value) => format!("{value:.2} {}", signal.unit),
            None => "unknown".into(),
        };
        let until = signal.covered_until.map(time::from_wire);
        let until =
            until.map(|until| format!("{} ({})", time::brief(until), time::from_now(until)));
        table.row([signal.kind.clone(), now, brief(signal.covered_from), output::or_dash(until)]);
    }
    table
}

fn file_table(files: &[SignalFile]) -> Table {
    let mut table = Table::new(["FILE", "READ", "RESULT"]);
    for file in files {
        let refusal = output::given(&file.refusal).map(|reason| format!("refused: {reason}"));
        let warnings = file.warnings.iter().map(|warning| format!("warning: {warning}"));
        let mut results =
            refusal.into_iter().chain(file.series.iter().map(summary)).chain(warnings);
        let first = results.next().unwrap_or_else(|| "accepted".into());
        table.row([&file.name, &brief(file.read_at), &first]);
        results.for_each(|result| table.row(["", "", &result]));
    }
    table
}

fn summary(series: &SignalSeries) -> String {
    let SignalSeries { name, kind, unit, start, end, intervals, .. } = series;
    let count = output::count(intervals, "interval");
    format!("{kind} `{name}` in {unit}: {count} from {} to {}", brief(*start), brief(*end))
}

fn brief(timestamp: Option<Timestamp>) -> String {
    output::or_dash(timestamp.map(time::from_wire).map(time::brief))
}

pub fn status_json(signal: &SignalStatus) -> Value {
    json!({
        "kind": signal.kind,
        "unit": signal.unit,
        "value_now": signal.value_now,
        "stale": signal.stale,
        "covered_from": rfc3339(signal.covered_from),
        "covered_until": rfc3339(signal.covered_until),
    })
}

fn file_json(file: &SignalFile) -> Value {
    let series = file.series.iter().map(|series| {
        json!({
            "series": series.name,
            "kind": series.kind,
            "unit": series.unit,
            "start": rfc3339(series.start),
            "end": rfc3339(series.end),
            "interval_count": series.intervals,
        })
    });
    json!({
        "name": file.name,
        "read_at": rfc3339(file.read_at),
        "refusal": output::given(&file.refusal),
        "provider": output::given(&file.provider),
        "signals": series.collect_vec(),
        "warnings": file.warnings,
    })
}
