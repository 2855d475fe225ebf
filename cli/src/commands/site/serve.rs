//! `ebbtide site serve`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use ebbtide_manager::{Ownership, OwnershipError, RestrictionFiles, host_name};
use ebbtide_scheduler::{Instant, Span};
use ebbtide_site::folder::{self, SiteFolder};
use ebbtide_site::meter::{self, DAY, STALE};
use ebbtide_site::proof::{Known, Sample};
use ebbtide_site::{Centre, Divider, Kind, Settings};
use serde::{Deserialize, Serialize};

use super::inbox::Inbox;
use super::meter::Meter;
use super::metrics;
use crate::commands::Global;
use crate::{client, failure, service, time};

const ROUND: Duration = Duration::from_secs(1);
/// An offer that is written anew shows that the service is up, and compares the clocks again.
const REPEAT_INTERVAL: Span = Span::from_mins(1);
const STATUS_INTERVAL: Span = Span::from_secs(2);
const METER_INTERVAL: Span = Span::from_secs(10);

/// All that outlasts the service.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    divider: Divider,
    centre: Centre,
}

struct Service {
    site: SiteFolder,
    metrics: Option<PathBuf>,
    settings: Settings,
    ledger: Ledger,
    /// The ledger has changed since it was stored, so nothing may go out.
    is_unsaved: bool,
    published: Option<Centre>,
    restrictions: RestrictionFiles,
    meter: Meter,
    inbox: Inbox,
    /// For each instance, the serial, generation and epoch of its offer's file, and its time.
    written: BTreeMap<String, ([u64; 3], Instant)>,
    /// Of the last day or two.
    samples: Vec<Sample>,
    metered_at: Instant,
    shown_at: Instant,
}

pub fn run(site: SiteFolder, metrics: Option<PathBuf>, global: &Global) -> anyhow::Result<()> {
    service::log_to_stderr(global.json);
    let ownership =
        Ownership::claim(&site.record(), &host_name(), Ownership::TIMEOUT).map_err(rival)?;
    let mut service = Service::open(site, metrics)?;
    tracing::info!(folder = %service.site.path().display(), "the site's service is up");
    client::block_on(async {
        let (stop, mut last_failure) = (service::stop_signals()?, None);
        loop {
            let outcome = match ownership.confirm() {
                Err(taken @ OwnershipError::Taken { .. }) => return Err(rival(taken)),
                confirmed => confirmed.map_err(rival).and_then(|()| service.round(&ownership)),
            };
            let failure = outcome.err().map(|error| failure::describe(&error));
            if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!("a round has failed: {failure}");
            }
            last_failure = failure;
            if stop.run_until_cancelled(tokio::time::sleep(ROUND)).await.is_none() {
                service.shown_at = Instant::DAWN;
                service.show(vec!["the service was stopped".into()]).ok();
                return Ok(ownership.release()?);
            }
        }
    })
}

fn rival(error: OwnershipError) -> anyhow::Error {
    let OwnershipError::Taken { host, .. } = error else { return error.into() };
    let host = host.map(|host| format!(" on {host}")).unwrap_or_default();
    anyhow::anyhow!("another `ebbtide site serve`{host} serves this folder; stop that one first")
}

fn is_due(last: Instant, interval: Span, now: Instant) -> bool {
    !(Span::ZERO..interval).contains(&(now - last))
}

impl Service {
    fn open(site: SiteFolder, metrics: Option<PathBuf>) -> anyhow::Result<Self> {
        let (settings, now) = (super::settings(&site)?, time::now());
        let ledger: Ledger = folder::load(&site.ledger()).context(
            "who holds which share is unknown; stop all instances, and have them join a new site",
        )?;
        if let Some(file) = metrics.as_ref().filter(|file| file.is_dir()) {
            bail!("{} is a folder; name a file in it, such as ebbtide.prom", file.display());
        }
        metrics.iter().try_for_each(|file| folder::replace(file, b"", false))?;
        Ok(Self {
            restrictions: RestrictionFiles::new(site.signals(), ledger.centre.rules.clone()),
            meter: Meter::new(&site, settings.zone()),
            samples: site.read_samples(now - DAY, now)?,
            inbox: Inbox::default(),
            is_unsaved: false,
            published: None,
            written: BTreeMap::new(),
            metered_at: Instant::DAWN,
            shown_at: Instant::DAWN,
            site,
            metrics,
            settings,
            ledger,
        })
    }

    fn round(&mut self, ownership: &Ownership) -> anyhow::Result<()> {
        let mut warnings = self.read_settings();
        warnings.extend(self.read_limits()?);
        let Ledger { divider, centre } = &mut self.ledger;
        self.inbox.collect(&self.site, divider)?;
        self.is_unsaved |= divider.divide(time::now(), centre, &self.settings);
        if self.is_unsaved {
            // The folder may have held this round up for long enough that another has taken over.
            ownership.confirm().map_err(rival)?;
            folder::save(&self.site.ledger(), &self.ledger, true)?;
            self.is_unsaved = false;
        }
        self.publish()?;
        self.record()?;
        self.show(warnings)
    }

    fn read_settings(&mut self) -> Vec<String> {
        match super::settings(&self.site) {
            Ok(settings) => {
                if settings.timezone != self.settings.timezone {
                    self.meter = Meter::new(&self.site, settings.zone());
                }
                self.settings = settings;
                Vec::new()
            }
            Err(error) => vec![format!("the last good settings stay in force: {error}")],
        }
    }

    fn read_limits(&mut self) -> anyhow::Result<Vec<String>> {
        let (now, mut centre) = (time::now(), self.ledger.centre.clone());
        self.restrictions.poll(now).map_err(folder::at(&self.site.signals()))?;
        if centre.rules != self.restrictions.rules() {
            centre.rules = self.restrictions.rules().into();
            folder::append(&self.site.history(), &Known { at: now, rules: centre.rules.clone() })?;
            tracing::info!(count = centre.rules.len(), "the restrictions have changed");
        }
        centre.loan_term = Some(self.settings.loan_term);
        let month = self.settings.month_around(now).0;
        let polled = self.meter.poll(month).map_err(folder::at(&self.site.meter()));
        let mut warnings: Vec<_> = self.meter.faults().collect();
        warnings.extend(polled.as_ref().err().map(ToString::to_string));
        let readings = self.meter.readings();
        if polled.unwrap_or(false) || is_due(self.metered_at, METER_INTERVAL, now) {
            let other = meter::other_watts(readings, &self.samples, centre.other_watts, now);
            // The readings that cannot be read may be the ones that showed more.
            let is_whole = warnings.is_empty() && self.meter.is_settled();
            centre.other_watts = other.max(centre.other_watts.filter(|_| !is_whole));
            (centre.peak_watts, self.metered_at) = (meter::peak_watts(readings, month, now), now);
        }
        if let Some(watts) = centre.other_watts {
            if !warnings.is_empty() {
                warnings.push("the other load cannot fall until all of meter/ can be read".into());
            } else if readings.is_empty() && self.meter.is_settled() {
                warnings.push(format!("meter/ has no readings, so the other load stays {watts} W"));
            }
        }
        if let Some(last) = readings.last().filter(|last| now - last.end > STALE) {
            let end = time::local(last.end);
            warnings.push(format!(
                "the meter's readings end on {end}, so their last day's highest counts"
            ));
        }
        if !readings.is_empty() && centre.rules.iter().any(|rule| rule.kind == Kind::Power) {
            warnings.push(
                "`power` limits only GPUs; for a limit on the meter, write `site_power`".into(),
            );
        }
        let refused = self.restrictions.refused().iter();
        warnings.extend(refused.map(|(name, cause)| format!("signals/{name} is refused: {cause}")));
        // A umask of 077 leaves such files. The service reads them, so nothing else tells staff.
        warnings.extend(self.restrictions.private().map(|name| {
            format!("only its owner can read signals/{name}, so no instance can; use `chmod a+r`")
        }));
        self.is_unsaved |= centre != self.ledger.centre;
        self.ledger.centre = centre;
        Ok(warnings)
    }

    fn publish(&mut self) -> anyhow::Result<()> {
        let Ledger { divider, centre } = &self.ledger;
        if self.published.as_ref() != Some(centre) {
            folder::save(&self.site.centre(), centre, false)?;
            self.published = Some(centre.clone());
        }
        for (name, offer) in divider.offers(time::now()) {
            let now = offer.written;
            let version = [offer.serial, offer.generation, offer.heard.map_or(0, |it| it.epoch)];
            let is_current =
                |&(last, at): &(_, _)| last == version && !is_due(at, REPEAT_INTERVAL, now);
            if !self.written.get(name).is_some_and(is_current) {
                folder::save(&self.site.offer(name), &offer, false)?;
                self.written.insert(name.into(), (version, now));
            }
        }
        Ok(())
    }

    fn record(&mut self) -> anyhow::Result<()> {
        let (now, Ledger { divider, centre }) = (time::now(), &self.ledger);
        let sample = divider.sample(now, centre);
        if self.samples.last().is_none_or(|last| sample.is_news(last, centre)) {
            folder::append(&self.site.samples(now), &sample)?;
            self.samples.retain(|old| (now - DAY * 2.0..now).contains(&old.at));
            self.samples.push(sample);
        }
        Ok(())
    }

    fn show(&mut self, warnings: Vec<String>) -> anyhow::Result<()> {
        let (now, Ledger { divider, centre }) = (time::now(), &self.ledger);
        if !is_due(self.shown_at, STATUS_INTERVAL, now) {
            return Ok(());
        }
        self.shown_at = now;
        let mut status = divider.status(now, centre, &self.settings);
        status.warnings.extend(warnings.into_iter().chain(self.inbox.faults()));
        folder::save(&self.site.status(), &status, false)?;
        if let Some(file) = &self.metrics {
            folder::replace(file, metrics::encode(&status)?.as_bytes(), false)?;
        }
        Ok(())
    }
}
