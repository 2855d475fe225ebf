//! Commands that do one thing to each of several jobs.

use std::process::ExitCode;

use ebbtide_proto::v1::Job;

use super::{JobJson, Selector};
use crate::client::{self, Control};
use crate::commands::Global;
use crate::{failure, output};

/// `change` returns what to tell of the job with this id, and that job.
pub fn change_each(
    jobs: &[Selector],
    global: &Global,
    change: impl AsyncFn(&mut Control, u64) -> anyhow::Result<(String, Job)>,
) -> anyhow::Result<ExitCode> {
    client::block_on(async {
        let mut control = global.control().await?;
        let mut code = ExitCode::SUCCESS;
        for selector in jobs {
            let changed = async {
                let id = selector.id(&mut control.clone().into()).await?;
                change(&mut control, id).await
            };
            match changed.await {
                Ok((_, job)) if global.json => output::json(&JobJson::from(&job))?,
                Ok((text, _)) => output::print(text)?,
                // One job that is refused must not leave the others as they were.
                Err(error) => code = failure::report(&error),
            }
        }
        Ok(code)
    })
}
