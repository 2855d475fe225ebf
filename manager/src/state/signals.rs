//! The signals in force: accepted files, laid over the tariff, and perhaps replayed.

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::Event;
use ebbtide_scheduler::energy::{Signals, Status as Freshness};
use ebbtide_scheduler::{Instant, Signal, SignalError, SignalKind, SignalUnit, Span};
use ebbtide_signals::{Reading, Replay};
use serde::{Deserialize, Serialize};

use super::State;
use crate::access::Digest;
use crate::journal::Kind;
use crate::store::{Document, Store, StoreError, Write};
use crate::wire::timestamp;

/// How far back and ahead a tariff is spelled out.
const TARIFF_REACH: Span = Span::from_hours(60 * 24);
/// A file that has left the folder is listed until there are this many newer ones.
const LISTED_FILES: usize = 200;

pub(super) struct Feed {
    /// From files, in their own time.
    accepted: Signals,
    /// Oldest first.
    files: Vec<FileRecord>,
    /// The replay under way, and when it began. A crash does not begin it again.
    replay: Option<(String, Instant)>,
}

/// What became of a file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileRecord {
    pub name: String,
    /// Of a file that is in the watched folder.
    pub modified: Option<Instant>,
    /// Of the contents of such a file.
    pub digest: Option<Digest>,
    pub refusal: Option<String>,
    pub provider: String,
    pub warnings: Vec<String>,
    read_at: Instant,
    series: Vec<SeriesRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SeriesRecord {
    name: String,
    unit: SignalUnit,
    coverage: Option<(Instant, Instant)>,
    intervals: usize,
}

impl FileRecord {
    pub fn new(name: String, modified: Option<Instant>) -> Self {
        Self { name, modified, ..Self::default() }
    }
}

impl Feed {
    pub async fn load(store: &Store) -> Result<Self, StoreError> {
        Ok(Self {
            accepted: store.document(Document::Signals).await?,
            files: store.document(Document::SignalFiles).await?,
            replay: store.document(Document::Replay).await?,
        })
    }
}

impl State {
    /// Takes all of the file's series or none.
    pub fn add_signal(
        &mut self,
        file: FileRecord,
        reading: Reading,
    ) -> Result<v1::SignalFile, SignalError> {
        let mut accepted = self.feed.accepted.clone();
        for series in &reading.series {
            accepted.add(&series.signal)?;
        }
        if let Some((tariff, price)) = self.tariff().zip(reading.signal(SignalKind::Price)) {
            tariff.overlaid(price)?;
        }
        self.write(Write::document(Document::Signals, &accepted));
        self.feed.accepted = accepted;
        self.apply_signals();
        let series = reading.series.into_iter().map(|series| SeriesRecord {
            unit: series.signal.unit().clone(),
            coverage: series.signal.coverage(),
            intervals: series.signal.intervals().len(),
            name: series.name,
        });
        let (provider, warnings) = (reading.provider.into(), reading.warnings);
        Ok(self.record_file(FileRecord { provider, warnings, series: series.collect(), ..file }))
    }

    /// If the file is one whose signals were taken before, touched or renamed since, notes that and
    /// returns true. Taken again, it would undo whatever has corrected it.
    pub fn recognise(&mut self, file: &FileRecord) -> bool {
        let earlier = self.folder_files().find(|old| {
            let is_alike =
                old.digest.is_some() && old.digest == file.digest && !old.series.is_empty();
            is_alike && (old.name == file.name || old.modified == file.modified)
        });
        let Some(earlier) = earlier.cloned() else { return false };
        self.list_file(FileRecord { name: file.name.clone(), modified: file.modified, ..earlier });
        true
    }

    pub fn record_file(&mut self, mut file: FileRecord) -> v1::SignalFile {
        match &file.refusal {
            Some(why) => {
                self.announce(Kind::FileRefused, format!("{} was refused: {why}", file.name))
            }
            None => self
                .announce(Kind::FileRead, format!("{} was read as {}", file.name, file.provider)),
        }
        file.read_at = self.now;
        let described = describe(&file);
        self.list_file(file);
        described
    }

    fn list_file(&mut self, file: FileRecord) {
        let files = &mut self.feed.files;
        files.retain(|old| {
            old.name != file.name || old.modified.is_some() != file.modified.is_some()
        });
        files.push(file);
        let mut excess = files.len().saturating_sub(LISTED_FILES);
        files.retain(|file| {
            let goes = excess > 0 && file.modified.is_none();
            excess -= usize::from(goes);
            !goes
        });
        self.write(Write::document(Document::SignalFiles, &self.feed.files));
    }

    /// The files of the watched folder, as they were when last read.
    pub fn folder_files(&self) -> impl Iterator<Item = &FileRecord> {
        self.feed.files.iter().filter(|file| file.modified.is_some())
    }

    /// Its signal stays in force. Its restrictions and its refusal do not.
    pub fn forget_file(&mut self, name: &str) {
        let is_it = |file: &FileRecord| file.name == name && file.modified.is_some();
        self.feed.files.retain(|file| !is_it(file) || !file.series.is_empty());
        for file in self.feed.files.iter_mut().filter(|file| is_it(file)) {
            file.modified = None;
        }
        self.write(Write::document(Document::SignalFiles, &self.feed.files));
        self.restrict_from_file(name, Vec::new());
    }

    /// Newest first.
    pub fn signal_files(&self) -> Vec<v1::SignalFile> {
        self.feed.files.iter().rev().map(describe).collect()
    }

    pub fn signal_statuses(&self) -> Vec<v1::SignalStatus> {
        let status = |kind| {
            let (signal, outlook) = (self.cluster.signals().get(kind)?, self.cluster.outlook());
            let (from, until) = signal.coverage()?;
            Some(v1::SignalStatus {
                kind: kind.to_string(),
                unit: signal.unit().to_string(),
                covered_from: timestamp(from),
                covered_until: timestamp(until),
                value_now: outlook.forecast(kind).map(|course| course.values.at(self.now)),
                stale: !matches!(outlook.status(kind), Freshness::Known { .. }),
            })
        };
        [SignalKind::Price, SignalKind::Carbon].into_iter().filter_map(status).collect()
    }

    pub(super) fn begin_replay(&mut self) {
        let replay = self.around.config().signals.replay;
        let setting = replay.map(|Replay { from, day }| format!("{from} {day}"));
        if self.feed.replay.as_ref().map(|(old, _)| old) != setting.as_ref() {
            self.feed.replay = setting.map(|setting| (setting, self.now));
            self.write(Write::document(Document::Replay, &self.feed.replay));
        }
    }

    pub fn end_replay(&mut self) {
        self.write(Write::document(Document::Replay, &None::<()>));
    }

    pub(super) fn apply_signals(&mut self) {
        let mut signals = self.feed.accepted.clone();
        self.set_trouble("tariff", None);
        if let Some(tariff) = self.tariff() {
            let merged = signals.price.as_ref().map(|files| tariff.overlaid(files)).transpose();
            let trouble = merged.as_ref().err();
            self.set_trouble(
                "tariff",
                trouble.map(|e| format!("the stored prices are ignored: {e}")),
            );
            signals.price = merged.ok().flatten().or(Some(tariff));
        }
        if let Some((replay, (_, began))) =
            self.around.config().signals.replay.zip(self.feed.replay.as_ref())
        {
            for signal in [&mut signals.price, &mut signals.carbon].into_iter().flatten() {
                *signal = replay.apply(signal, *began);
            }
        }
        self.notify(Event::Signals(signals));
    }

    fn tariff(&self) -> Option<Signal> {
        let config = &self.around.config().signals;
        let centre = config.replay.map_or(self.now, |replay| replay.from.into());
        Some(config.tariff.as_ref()?.signal(centre - TARIFF_REACH, centre + TARIFF_REACH))
    }
}

fn describe(file: &FileRecord) -> v1::SignalFile {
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
    }
}
