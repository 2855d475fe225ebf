//! `ebbtide reload`

use std::process::ExitCode;

use ebbtide_proto::v1::{ReloadRequest, ReloadResponse};
use serde_json::json;

use super::Global;
use crate::{client, output};

/// Have the manager read its config file again
///
/// Jobs keep running. A config with an error is refused, and the old one stays in force.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide reload")]
pub struct Args {}

pub fn run(_: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let ReloadResponse { file, awaiting_restart } = client::block_on(async {
        Ok(global.control().await?.reload(ReloadRequest {}).await?.into_inner())
    })?;
    for key in &awaiting_restart {
        output::warn(format_args!("the change to `{key}` takes effect at the next `ebbtide up`"));
    }
    if global.json {
        output::json(&json!({ "file": file, "awaiting_restart": awaiting_restart }))?;
    } else {
        output::print(format_args!("Reloaded {}.", output::plain(&file)))?;
    }
    Ok(ExitCode::SUCCESS)
}
