//! The signals in force: accepted files, laid over the tariff, and perhaps replayed.

use ebbtide_scheduler::cluster::Event;
use ebbtide_scheduler::energy::Signals;
use ebbtide_scheduler::{Instant, Signal, SignalError, SignalKind, Span};
use ebbtide_signals::{Reading, Replay};

use super::Core;
use crate::config::{self, Config};
use crate::model::EventKind;
use crate::store::{Document, FileRecord, FileValues, SeriesRecord, Store, StoreError, Write};

/// How far back and ahead a tariff is spelled out.
const TARIFF_REACH: Span = Span::from_hours(60 * 24);
/// A file that has left the folder is listed until there are this many newer ones.
const LISTED_FILES: usize = 200;

pub struct SignalFeed {
    /// Oldest first.
    values: Vec<FileValues>,
    /// Those laid over each other, in their own time.
    accepted: Signals,
    /// The scheduler has yet to be told.
    has_changed: bool,
    /// Oldest first.
    files: Vec<FileRecord>,
    /// The replay under way, and when it began. A crash does not begin it again.
    replay: Option<(String, Instant)>,
}

impl SignalFeed {
    pub(super) async fn load(store: &Store, core: &mut Core) -> Result<Self, StoreError> {
        let values = store.signal_values().await?;
        let mut feed = Self {
            accepted: merged(&values)?,
            values,
            has_changed: false,
            files: store.signal_files().await?,
            replay: store.document(Document::Replay).await?,
        };
        feed.reconfigure(core);
        Ok(feed)
    }

    /// Oldest first.
    pub fn files(&self) -> &[FileRecord] {
        &self.files
    }

    /// Takes all of the file's series or none.
    pub fn add(
        &mut self,
        core: &mut Core,
        file: FileRecord,
        reading: Reading,
    ) -> Result<FileRecord, SignalError> {
        let tariff = tariff(&core.config().signals, core.now);
        for series in &reading.series {
            let kind = series.signal.kind();
            let tariff = tariff.as_ref().filter(|_| kind == SignalKind::Price);
            for older in
                [self.accepted.get(kind), tariff, reading.signal(kind)].into_iter().flatten()
            {
                older.admit(&series.signal)?;
            }
        }
        for series in &reading.series {
            self.accepted.add(&series.signal)?;
            self.keep_values(core, &file, series.signal.clone());
        }
        self.has_changed = true;
        let series = reading.series.into_iter().map(|series| SeriesRecord {
            unit: series.signal.unit().clone(),
            coverage: series.signal.coverage(),
            intervals: series.signal.intervals().len(),
            name: series.name,
        });
        let (provider, warnings) = (reading.provider.into(), reading.warnings);
        Ok(self
            .record_file(core, FileRecord { provider, warnings, series: series.collect(), ..file }))
    }

    /// A file may be fetched anew every few minutes. So of the versions before the last two, only
    /// the values are kept that the next one did not replace.
    fn keep_values(&mut self, core: &mut Core, file: &FileRecord, signal: Signal) {
        let id = self.values.last().map_or(1, |last| last.id + 1);
        let is_version =
            |old: &&mut FileValues| old.file == file.name && old.signal.kind() == signal.kind();
        let mut versions = self.values.iter_mut().rev().filter(is_version);
        if let Some((last, older)) = versions.next().zip(versions.next()) {
            older.signal = older.signal.without(&last.signal);
            core.write(Write::SignalValues(older.clone()));
            self.values.retain(|values| values.signal.coverage().is_some());
        }
        let values = FileValues {
            id,
            file: file.name.clone(),
            modified: file.modified,
            read_at: core.now,
            signal,
        };
        core.write(Write::SignalValues(values.clone()));
        self.values.push(values);
    }

    /// If the file is one whose signals were taken before, touched or renamed since, notes that and
    /// returns true. Taken again, it would undo whatever has corrected it.
    pub fn recognise(&mut self, core: &mut Core, file: &FileRecord) -> bool {
        let earlier = self.folder_files().find(|old| {
            let is_alike =
                old.digest.is_some() && old.digest == file.digest && !old.series.is_empty();
            is_alike && (old.name == file.name || old.modified == file.modified)
        });
        let Some(earlier) = earlier.cloned() else { return false };
        self.list_file(
            core,
            FileRecord { name: file.name.clone(), modified: file.modified, ..earlier },
        );
        true
    }

    pub fn record_file(&mut self, core: &mut Core, mut file: FileRecord) -> FileRecord {
        match &file.refusal {
            Some(why) => {
                core.announce(EventKind::FileRefused, format!("{} was refused: {why}", file.name))
            }
            None => core.announce(
                EventKind::FileRead,
                format!("{} was read as {}", file.name, file.provider),
            ),
        }
        file.read_at = core.now;
        self.list_file(core, file.clone());
        file
    }

    fn list_file(&mut self, core: &mut Core, mut file: FileRecord) {
        file.id = self.files.last().map_or(1, |last| last.id + 1);
        self.unlist(core, |old| {
            old.name == file.name && old.modified.is_some() == file.modified.is_some()
        });
        core.write(Write::SignalFile(file.clone()));
        self.files.push(file);
        let mut excess = self.files.len().saturating_sub(LISTED_FILES);
        let newest = self.files.last().map(|last| last.id);
        self.unlist(core, |file| {
            let goes = excess > 0 && file.modified.is_none() && Some(file.id) != newest;
            excess -= usize::from(goes);
            goes
        });
    }

    fn unlist(&mut self, core: &mut Core, goes: impl FnMut(&mut FileRecord) -> bool) {
        for file in self.files.extract_if(.., goes) {
            core.write(Write::UnlistSignalFile { id: file.id });
        }
    }

    /// The files of the watched folder, as they were when last read.
    pub fn folder_files(&self) -> impl Iterator<Item = &FileRecord> {
        self.files.iter().filter(|file| file.modified.is_some())
    }

    /// Its signal stays in force. Its refusal does not.
    pub fn forget_file(&mut self, core: &mut Core, name: &str) {
        let is_it = |file: &FileRecord| file.name == name && file.modified.is_some();
        self.unlist(core, |file| is_it(file) && file.series.is_empty());
        for file in self.files.iter_mut().filter(|file| is_it(file)) {
            file.modified = None;
            core.write(Write::SignalFile(file.clone()));
        }
    }

    pub(super) fn reconfigure(&mut self, core: &mut Core) {
        let replay = core.config().signals.replay;
        let setting = replay.map(|Replay { from, day }| format!("{from} {day}"));
        if self.replay.as_ref().map(|(old, _)| old) != setting.as_ref() {
            self.replay = setting.map(|setting| (setting, core.now));
            core.write(Write::document(Document::Replay, &self.replay));
        }
        self.apply(core);
    }

    /// Once a turn, however many files it brought.
    pub(super) fn apply_changes(&mut self, core: &mut Core) {
        if std::mem::take(&mut self.has_changed) {
            self.apply(core);
        }
    }

    /// A tariff is spelled out only so far ahead.
    pub(super) fn extend_tariff(&self, core: &mut Core) {
        if core.config().signals.tariff.is_some() {
            self.apply(core);
        }
    }

    pub fn end_replay(&self, core: &mut Core) {
        core.write(Write::document(Document::Replay, &None::<()>));
    }

    fn apply(&self, core: &mut Core) {
        let began = self.replay.as_ref().map(|(_, began)| *began);
        let (signals, trouble) =
            in_force(self.accepted.clone(), &core.config().signals, core.now, began);
        core.set_trouble("tariff", trouble);
        core.notify(Event::Signals(signals));
    }
}

/// The signals that were in force at `now`, when the store was last written.
pub async fn stored_signals(
    store: &Store,
    config: Option<&Config>,
    now: Instant,
) -> Result<Signals, StoreError> {
    let accepted = merged(&store.signal_values().await?)?;
    let replay: Option<(String, Instant)> = store.document(Document::Replay).await?;
    Ok(match config {
        Some(config) => in_force(accepted, &config.signals, now, replay.map(|(_, began)| began)).0,
        None => accepted,
    })
}

fn merged(values: &[FileValues]) -> serde_json::Result<Signals> {
    let mut signals = Signals::default();
    for FileValues { signal, .. } in values {
        signals.add(signal).map_err(serde::de::Error::custom)?;
    }
    Ok(signals)
}

/// Also says why the files' prices are ignored, if they are.
fn in_force(
    mut signals: Signals,
    config: &config::Signals,
    now: Instant,
    replay_began: Option<Instant>,
) -> (Signals, Option<String>) {
    let mut trouble = None;
    if let Some(tariff) = tariff(config, now) {
        let merged = signals.price.as_ref().map(|files| tariff.overlaid(files)).transpose();
        trouble = merged.as_ref().err().map(|e| format!("the stored prices are ignored: {e}"));
        signals.price = merged.ok().flatten().or(Some(tariff));
    }
    match config.replay.map(|replay| (replay, replay_began)) {
        Some((replay, Some(began))) => {
            for signal in [&mut signals.price, &mut signals.carbon].into_iter().flatten() {
                *signal = replay.apply(signal, began);
            }
        }
        // It has ended, and nothing says any more which time stood for which.
        Some((_, None)) => {
            for signal in [&mut signals.price, &mut signals.carbon].into_iter().flatten() {
                *signal = signal.slice(now, now);
            }
        }
        None => {}
    }
    (signals, trouble)
}

fn tariff(config: &config::Signals, now: Instant) -> Option<Signal> {
    let centre = config.replay.map_or(now, |replay| replay.from.into());
    Some(config.tariff.as_ref()?.signal(centre - TARIFF_REACH, centre + TARIFF_REACH))
}
