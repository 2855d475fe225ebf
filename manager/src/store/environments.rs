//! Which file holds each live job's environment.

use std::collections::HashMap;

use ebbtide_scheduler::JobId;
use sqlx::{query, query_as};

use super::{Store, StoreError, Write};
use crate::model::clock;
use crate::state_folder::Environment;

impl Store {
    /// Saves what the new jobs among `writes` need beside the store, and returns each one's file.
    /// Jobs that come together with one environment share a file.
    pub(super) fn prepare_new_jobs(
        &self,
        writes: &[Write],
    ) -> Result<HashMap<JobId, String>, StoreError> {
        let (mut names, mut files) = (HashMap::new(), Vec::new());
        let mut last: Option<(&Environment, String)> = None;
        for write in writes {
            let Write::NewJob(job, program) = write else { continue };
            let name = match last.filter(|&(environment, _)| {
                std::ptr::eq(environment, &program.environment)
                    || *environment == program.environment
            }) {
                Some((_, name)) => name,
                None => {
                    // After a rerun, the file of the job's first run may still serve other jobs.
                    let name = format!("{}-{}.json", job.id, clock::now().millis());
                    files.push((name.clone(), serde_json::to_string(&program.environment)?));
                    name
                }
            };
            last = Some((&program.environment, name.clone()));
            names.insert(job.id, name);
        }
        if let Some(&id) = names.keys().max() {
            self.folder.save_environments(&files)?;
            self.folder.set_last_job_id(id.max(self.folder.last_job_id()))?;
        }
        Ok(names)
    }

    /// Deletes the files that no live job has. It must not run during a commit.
    pub async fn delete_unused_environments(&self, names: Vec<String>) -> Result<(), StoreError> {
        for name in names {
            let user = query_as("SELECT id FROM jobs WHERE environment_file = ? LIMIT 1");
            if self.fetch::<(i64,)>(user.bind(&name)).await?.is_empty() {
                self.folder.delete_environment(&name)?;
            }
        }
        Ok(())
    }

    /// Completes the migration of a store that holds environments itself.
    pub(super) async fn move_environments_out(&self) -> Result<(), StoreError> {
        let held = "SELECT id, environment FROM jobs WHERE NOT retired AND environment IS NOT NULL";
        let held: Vec<(u64, String)> = self.fetch(query_as(held)).await?;
        let files: Vec<_> =
            held.into_iter().map(|(id, json)| (file_name(JobId(id)), json)).collect();
        self.folder.save_environments(&files)?;
        if !files.is_empty() {
            // What has been deleted stays in the write-ahead log until that is emptied.
            query(
                "UPDATE jobs SET environment = NULL, environment_file = id || '.json'
                 WHERE NOT retired AND environment IS NOT NULL;
                 PRAGMA wal_checkpoint(TRUNCATE)",
            )
            .execute(&self.pool)
            .await?;
        }
        Ok(())
    }
}

fn file_name(job: JobId) -> String {
    format!("{job}.json")
}
