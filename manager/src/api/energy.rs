//! The calls about signals and usage.

use std::str::FromStr;

use ebbtide_proto::v1;
use ebbtide_scheduler::energy::PERIOD;
use ebbtide_scheduler::{Instant, SignalKind};
use ebbtide_signals::Options;
use tonic::Status;

use super::{Services, wire};
use crate::engine::{FileRecord, State, off_the_loop};
use crate::model::clock;

impl Services {
    pub(super) async fn take_signal(
        &self,
        request: v1::AddSignalRequest,
    ) -> Result<v1::SignalFile, Status> {
        self.require_disk_space()?;
        let name =
            wire::name("the file's name", request.name)?.unwrap_or_else(|| "the file".into());
        let configured = self.context.config().signals.options();
        let names_series = !request.series.is_empty();
        let options = Options {
            series: if names_series { request.series } else { configured.series },
            timezone: given(&request.timezone)?.or(configured.timezone),
            unit: given(&request.unit)?.or(configured.unit),
            date_order: given(&request.date_order)?.or(configured.date_order),
        };
        // The folder's series may be meant for another file.
        let read =
            if names_series { ebbtide_signals::read } else { ebbtide_signals::read_from_folder };
        let reading = off_the_loop(move || read(&request.content, &options)).await?;
        let reading = reading.map_err(|error| wire::invalid(format!("{name}: {error}")))?;
        let file = FileRecord::new(name.clone(), None);
        let added =
            self.handle.apply(|state| state.signals.add(&mut state.core, file, reading)).await?;
        Ok(wire::signal_file(&added.map_err(|error| wire::invalid(format!("{name}: {error}")))?))
    }

    pub(super) async fn usage(
        &self,
        request: v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse, Status> {
        let from = request.from.map_or(Instant::DAWN, |from| wire::instant(from).floor(PERIOD));
        let until = request.until.map_or(Instant::NEVER, wire::instant);
        if until <= from {
            return Err(wire::invalid("the period ends before it starts"));
        }
        self.handle.apply(|state| state.core.save_usage()).await?;
        let usage = self.store.usage(from, until).await?;
        let first = usage.first().map_or_else(clock::now, |row| row.period);
        let usage = usage.into_iter().map(wire::usage).collect();
        // Run in another order, the same jobs could have ended later.
        let last = until.min(clock::now()) + self.context.config().day() * 7.0;
        let charges = self.handle.ask(move |State { core, .. }| {
            let currency = core.cluster.signals().currency().unwrap_or_default().into();
            let charges = |kind| wire::charges(core, kind, first, last);
            (currency, charges(SignalKind::Price), charges(SignalKind::Carbon))
        });
        let (currency, price, carbon) = charges.await?;
        let jobs = self.jobs_alive_in(from, until).await?;
        let stretches =
            self.store.segments(from, until).await?.into_iter().map(wire::segment).collect();
        Ok(v1::GetUsageResponse { currency, usage, jobs, stretches, price, carbon })
    }
}

fn given<T: FromStr<Err: ToString>>(text: &str) -> Result<Option<T>, Status> {
    (!text.is_empty()).then(|| text.parse().map_err(wire::invalid)).transpose()
}
