//! The batch jobs that Ebbtide submits for itself, as `sbatch` arguments.

use std::path::Path;
use std::time::Duration;

use itertools::{Itertools, chain};

use crate::JobId;

/// One node, for one command.
pub struct NodeRequest<'a> {
    pub partition: Option<&'a str>,
    pub account: Option<&'a str>,
    pub gpu_type: &'a str,
    pub gpus: u32,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub time_limit: Duration,
    /// Gets the output, as `JOBID.out`.
    pub log_folder: &'a Path,
    /// They come last, so that they win.
    pub site_arguments: &'a [String],
    pub command: &'a [String],
}

impl NodeRequest<'_> {
    pub fn arguments(&self) -> Vec<String> {
        // A node that is preempted is asked for again only if it is still needed.
        let fixed = ["--nodes=1", "--ntasks=1", "--no-requeue"].map(String::from);
        let logs = self.log_folder.display().to_string().replace('%', "%%");
        let given = [
            Some(format!("--output={logs}/%j.out")),
            self.partition.map(|partition| format!("--partition={partition}")),
            self.account.map(|account| format!("--account={account}")),
            self.cpus.map(|cpus| format!("--cpus-per-task={cpus}")),
            self.memory_mib.map(|mib| format!("--mem={mib}M")),
            Some(format!("--gres=gpu:{}:{}", self.gpu_type, self.gpus)),
            Some(format!("--time={}", self.time_limit.as_secs().div_ceil(60))),
        ];
        let site = self.site_arguments.iter().cloned();
        chain!(fixed, given.into_iter().flatten(), site, [wrap(self.command)]).collect()
    }
}

/// Makes a job of `arguments` that starts when `earlier` has ended, however it ends.
pub fn following(earlier: JobId, arguments: &[String]) -> Vec<String> {
    [&[format!("--dependency=afterany:{earlier}")], arguments].concat()
}

/// Whether `arguments` would override the name that a job is submitted with.
pub fn renames_job(arguments: &[String]) -> bool {
    arguments.iter().any(|word| word.starts_with("--job-name") || word.starts_with("-J"))
}

/// Each word stays a word.
fn wrap(argv: &[String]) -> String {
    let mut quoted = argv.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    format!("--wrap=exec {}", quoted.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_wrapped_words_back_unchanged() {
        let awkward = "it's $(not) `a` \"command\"; *";
        let wrapped = wrap(&["printf".into(), "%s".into(), awkward.into()]);
        let script = wrapped.strip_prefix("--wrap=").unwrap();
        let output = std::process::Command::new("sh").args(["-c", script]).output().unwrap();
        assert_eq!(output.stdout, awkward.as_bytes());
    }
}
