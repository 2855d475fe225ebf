//! The signals and their files, as people see them.

use ebbtide_proto::v1;
use ebbtide_scheduler::energy::{Settings, Signals, Status as Freshness};
use ebbtide_scheduler::{Instant, SignalKind};

use super::{interval, timestamp};
use crate::engine::{Core, State};
use crate::store::FileRecord;

pub fn signal_statuses(core: &Core) -> Vec<v1::SignalStatus> {
    let status = |kind| {
        let (signal, outlook) = (core.cluster.signals().get(kind)?, core.cluster.outlook());
        let (from, until) = signal.coverage()?;
        Some(v1::SignalStatus {
            kind: kind.to_string(),
            unit: signal.unit().to_string(),
            covered_from: timestamp(from),
            covered_until: timestamp(until),
            value_now: outlook.forecast(kind).map(|course| course.values.at(core.now)),
            stale: !matches!(outlook.status(kind), Freshness::Known { .. }),
        })
    };
    [SignalKind::Price, SignalKind::Carbon].into_iter().filter_map(status).collect()
}

/// What a MWh at the GPUs cost, and what a kWh emitted in grams, as usage is charged.
pub fn charges(
    signals: &Signals,
    budget: &Settings,
    kind: SignalKind,
    from: Instant,
    until: Instant,
) -> Vec<v1::Interval> {
    let charged = |value| match kind {
        SignalKind::Price => budget.cost_per_kwh(value) * 1000.0,
        SignalKind::Carbon => budget.kg_per_kwh(value) * 1000.0,
    };
    let known = signals.get(kind).into_iter().flat_map(|s| s.within(from, until));
    known.map(|known| interval(known.start, known.end, charged(known.value))).collect()
}

pub fn signal_list(State { core, signals, .. }: &State) -> v1::ListSignalsResponse {
    let source = |kind: SignalKind, file: &str, (start, end), doubt: &str| v1::SignalSource {
        kind: kind.to_string(),
        file: file.into(),
        start: timestamp(start),
        end: timestamp(end),
        doubt: doubt.into(),
    };
    let layers = signals.layers();
    let sources = [SignalKind::Price, SignalKind::Carbon].map(|kind| layers.sources(kind));
    let sources =
        sources.iter().flatten().map(|it| source(it.kind, it.file, (it.start, it.end), ""));
    let held_back = layers.held_back().filter_map(|(values, doubt)| {
        Some(source(values.signal.kind(), &values.file, values.signal.coverage()?, doubt))
    });
    v1::ListSignalsResponse {
        signals: signal_statuses(core),
        files: signals.files().iter().rev().map(signal_file).collect(),
        folder: core.context.signal_folder().to_string_lossy().into(),
        sources: sources.collect(),
        held_back: held_back.collect(),
    }
}

pub fn signal_file(file: &FileRecord) -> v1::SignalFile {
    let series = file.series.iter().map(|series| v1::SignalSeries {
        name: series.name.clone(),
        kind: series.unit.kind().to_string(),
        unit: series.unit.to_string(),
        start: series.coverage.and_then(|(start, _)| timestamp(start)),
        end: series.coverage.and_then(|(_, end)| timestamp(end)),
        intervals: series.intervals as u64,
    });
    v1::SignalFile {
        name: file.name.clone(),
        read_at: timestamp(file.read_at),
        refusal: file.refusal.clone().unwrap_or_default(),
        provider: file.provider.clone(),
        series: series.collect(),
        warnings: file.warnings.clone(),
        withdrawn: file.withdrawn,
    }
}
