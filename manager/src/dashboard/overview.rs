//! All that the page shows, as one JSON document. Only the page relies on its shape.

use serde_json::{Value, json};
use tonic::Status;

use super::history::{estimated_watts, measured_watts};
use super::observer::Observer;
use super::tables::{self, Selection};
use super::timeline::seconds;

pub async fn gather(observer: &Observer, selection: &Selection) -> Result<Value, Status> {
    let picture = observer.picture().await?;
    let (status, config) = (&picture.status, observer.context.config());
    let present = &picture.sample;
    let signal = |kind| {
        let signal = status.signals.iter().find(|signal| signal.kind == kind)?;
        Some(json!({ "unit": signal.unit, "value": signal.value_now, "stale": signal.stale }))
    };
    Ok(json!({
        "version": status.version,
        "now": seconds(picture.at),
        "first_seen": seconds(picture.first_seen),
        "day": config.day().secs(),
        "is_replay": config.signals.replay.is_some(),
        "is_simulated": present.is_simulated,
        "warnings": status.warnings,
        "price": signal("price"),
        "carbon": signal("carbon"),
        "currency": picture.currency,
        "last_day": picture.last_day,
        "present": {
            "capacity": present.gpus,
            "in_use": present.gpus_in_use,
            "budget": present.budget_gpus,
            "limit_gpus": present.limit_gpus,
            "limit_watts": present.limit_watts,
            "measured_watts": measured_watts(present),
            "estimated_watts": estimated_watts(present),
            "measured_host_watts": present.measured_host_watts.round(),
            "estimated_host_watts": present.estimated_host_watts.round(),
            "limit_site_watts": present.limit_site_watts,
            "running": status.running,
            "queued": status.queued,
            "paused": status.paused,
        },
        "timeline": picture.timeline,
        "jobs": tables::jobs(observer, &picture, &selection.jobs).await?,
        "gpus": tables::gpus(&picture.nodes, &selection.gpus),
        "has_nodes": !picture.nodes.is_empty(),
        "has_leases": !status.leases.is_empty(),
        "leases": tables::leases(&status.leases, &selection.leases),
    }))
}
