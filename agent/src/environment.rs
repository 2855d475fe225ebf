//! The environment that a worker runs in.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use ebbtide_proto::v1::Launch;
use ebbtide_proto::{BUNDLE_ARCHIVE, StateDir};

use crate::devices::{CudaNames, GpuName};
use crate::worker::StartError;

/// These describe the job from which the command was submitted, if any.
const FOREIGN_PREFIXES: [&str; 6] =
    ["SLURM_", "SLURMD_", "PMI_", "PMIX_", "TORCHELASTIC_", SLINGSHOT];
/// Slurm tells a step through these which of Slingshot's networks it may use.
const SLINGSHOT: &str = "SLINGSHOT_";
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
const UNBUFFERED: &str = "PYTHONUNBUFFERED";
const GLOO_INTERFACE: &str = "GLOO_SOCKET_IFNAME";

/// Settles all that depends on this node: afterwards `command.environment` is the whole environment
/// and `log_file` and `bundle` are absolute.
pub fn complete(
    mut launch: Launch,
    dir: &StateDir,
    cuda_names: &CudaNames,
) -> Result<Launch, StartError> {
    let mut own = std::mem::take(&mut launch.variables);
    let devices = visible(&launch.visible_devices, cuda_names)?;
    // A pasted `CUDA_VISIBLE_DEVICES=0,1 torchrun` names others' GPUs, so the ranks get these back.
    if let Some(ranks) = own.get_mut("EBBTIDE_RANKS") {
        ranks.extend(devices.iter().map(|(name, value)| format!(" {name}={value}")));
    }
    own.extend(devices);
    let inherited = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    own.extend(inherited.filter(|(name, _)| name.starts_with(SLINGSHOT)));
    own.insert("EBBTIDE_DIR".into(), dir.path().to_string_lossy().into());

    let command = launch.command.get_or_insert_default();
    command.environment.retain(|name, value| travels(name, value));
    command.environment.insert("PWD".into(), command.directory.clone());
    // Python holds back what it prints to a pipe, and a stop signal would lose it.
    if !command.environment.contains_key(UNBUFFERED) {
        own.insert(UNBUFFERED.into(), "1".into());
    }
    // Left alone, gloo listens wherever the machine's name points. A container's prefix may precede
    // the submitter's choice.
    if !command.environment.keys().any(|name| name.ends_with(GLOO_INTERFACE))
        && let Some(interface) = own.get("EBBTIDE_HOST").and_then(|host| interface_with(host))
    {
        own.insert(GLOO_INTERFACE.into(), interface);
    }
    if !launch.bundle.is_empty() {
        launch.bundle = dir.path().join(&launch.bundle).to_string_lossy().into();
        own.insert("EBBTIDE_BUNDLE".into(), launch.bundle.clone());
        // Not among `own`: in a container it would replace the image's path.
        let path = command.environment.entry("PYTHONPATH".into()).or_default();
        let separator = if path.is_empty() { "" } else { ":" };
        *path = format!("{}/{BUNDLE_ARCHIVE}{separator}{path}", launch.bundle);
    }
    if let Some(prefix) = command.argv.first().and_then(|program| container_prefix(program)) {
        command.environment.extend(prefixed(prefix, &own));
    }
    command.environment.extend(own);
    launch.log_file = dir.path().join(&launch.log_file).to_string_lossy().into();
    Ok(launch)
}

/// The variables that show a worker these devices, in this order.
fn visible(devices: &[String], names: &CudaNames) -> Result<Vec<(String, String)>, StartError> {
    let (mut cuda, mut rocr) = (Vec::new(), Vec::new());
    for id in devices {
        match names.get(id) {
            Some(None) => {}
            Some(Some(GpuName::Cuda(name))) => cuda.push(name.clone()),
            // HIP reads CUDA's variable too, as positions among what ROCR's leaves.
            Some(Some(GpuName::Rocr(name))) => {
                cuda.push(rocr.len().to_string());
                rocr.push(name.clone());
            }
            Some(Some(GpuName::Missing(_))) | None => {
                return Err(StartError::UnknownDevice(id.clone()));
            }
        }
    }
    let mut variables = vec![("CUDA_VISIBLE_DEVICES".into(), cuda.join(","))];
    variables.extend((!rocr.is_empty()).then(|| ("ROCR_VISIBLE_DEVICES".into(), rocr.join(","))));
    Ok(variables)
}

/// `None` if `host` is a name, and not an address.
fn interface_with(host: &str) -> Option<String> {
    let address = host.parse::<IpAddr>().ok()?;
    Some(if_addrs::get_if_addrs().ok()?.into_iter().find(|one| one.ip() == address)?.name)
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
