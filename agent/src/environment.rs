//! The environment that a worker runs in.

use std::collections::BTreeMap;
use std::path::Path;

use ebbtide_proto::StateDir;
use ebbtide_proto::v1::Launch;

use crate::devices::CudaNames;
use crate::worker::StartError;

/// These describe the job from which the command was submitted, if any.
const FOREIGN_PREFIXES: [&str; 5] = ["SLURM_", "SLURMD_", "PMI_", "PMIX_", "TORCHELASTIC_"];
/// These describe the machine from which it was submitted.
const FOREIGN_NAMES: [&str; 7] = [
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "HIP_VISIBLE_DEVICES",
    "HOSTNAME",
    "NVIDIA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];
/// Sites often make these folders for one login or one job.
const LOCAL_FOLDERS: [&str; 2] = ["TMPDIR", "XDG_RUNTIME_DIR"];

/// Settles all that depends on this node: afterwards `command.environment` is the whole environment
/// and `log_file` is absolute.
pub fn complete(
    mut launch: Launch,
    dir: &StateDir,
    cuda_names: &CudaNames,
) -> Result<Launch, StartError> {
    let mut own = std::mem::take(&mut launch.variables);
    own.insert("CUDA_VISIBLE_DEVICES".into(), visible(&launch.visible_devices, cuda_names)?);
    own.insert("EBBTIDE_DIR".into(), dir.path().to_string_lossy().into());

    let command = launch.command.get_or_insert_default();
    command.environment.retain(|name, value| travels(name, value));
    command.environment.insert("PWD".into(), command.directory.clone());
    if let Some(prefix) = command.argv.first().and_then(|program| container_prefix(program)) {
        command.environment.extend(prefixed(prefix, &own));
    }
    command.environment.extend(own);
    launch.log_file = dir.path().join(&launch.log_file).to_string_lossy().into();
    Ok(launch)
}

fn visible(devices: &[String], cuda_names: &CudaNames) -> Result<String, StartError> {
    let mut names = Vec::new();
    for id in devices {
        let name = cuda_names.get(id).ok_or_else(|| StartError::UnknownDevice(id.clone()))?;
        names.extend(name.as_deref());
    }
    Ok(names.join(","))
}

fn travels(name: &str, value: &str) -> bool {
    match name {
        "SLURM_CONF" => true,
        _ if LOCAL_FOLDERS.contains(&name) => Path::new(value).is_dir(),
        _ => {
            !FOREIGN_NAMES.contains(&name)
                && !FOREIGN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        }
    }
}

/// With `--cleanenv` or `--containall`, only variables with this prefix reach the container.
fn container_prefix(program: &str) -> Option<&'static str> {
    match Path::new(program).file_name()?.to_str()? {
        "apptainer" => Some("APPTAINERENV_"),
        "singularity" => Some("SINGULARITYENV_"),
        _ => None,
    }
}

fn prefixed(prefix: &str, variables: &BTreeMap<String, String>) -> Vec<(String, String)> {
    variables.iter().map(|(name, value)| (format!("{prefix}{name}"), value.clone())).collect()
}
