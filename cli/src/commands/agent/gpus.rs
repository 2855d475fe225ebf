//! Which of the machine's GPUs an agent may use.

use std::env;

use ebbtide_agent::GrantedGpu;
use ebbtide_slurm::Grant;

/// `None` is all that the machine has.
pub fn granted(grant: Option<&Grant>) -> Option<Vec<GrantedGpu>> {
    granted_gpus(env::var("CUDA_VISIBLE_DEVICES").ok().as_deref(), grant)
}

/// `visible` is `CUDA_VISIBLE_DEVICES`, which under Slurm names the granted GPUs as the step sees them.
fn granted_gpus(visible: Option<&str>, grant: Option<&Grant>) -> Option<Vec<GrantedGpu>> {
    // As for CUDA, the list ends at the first entry that names no device, such as -1.
    let names = visible.map(|list| {
        let is_device = |name: &&str| {
            name.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-")
        };
        list.split(',').map(str::trim).take_while(is_device).map(String::from).collect::<Vec<_>>()
    });
    let Some(Grant { gpus, .. }) = grant else {
        return Some(
            names?.into_iter().map(|cuda_name| GrantedGpu { cuda_name, gpu_type: None }).collect(),
        );
    };
    let names = names.unwrap_or_else(|| gpus.iter().map(|gpu| gpu.index.to_string()).collect());
    let named = names.into_iter().zip(gpus);
    Some(
        named
            .map(|(cuda_name, gpu)| GrantedGpu { cuda_name, gpu_type: gpu.gpu_type.clone() })
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use ebbtide_slurm::Gpu;

    use super::*;

    fn offered(visible: Option<&str>, granted: Option<&[(u64, &str)]>) -> Option<String> {
        let gpu = |&(index, gpu_type): &(u64, &str)| Gpu { index, gpu_type: Some(gpu_type.into()) };
        let grant = granted.map(|gpus| Grant {
            node: "n1".into(),
            cpus: 4,
            memory_mib: None,
            gpus: gpus.iter().map(gpu).collect(),
        });
        let show =
            |gpu: GrantedGpu| format!("{}:{} ", gpu.cuda_name, gpu.gpu_type.unwrap_or_default());
        Some(granted_gpus(visible, grant.as_ref())?.into_iter().map(show).collect())
    }

    #[test]
    fn under_slurm_only_granted_gpus_are_offered_and_as_the_step_numbers_them() {
        let granted = [(2, "v100"), (5, "a100")];
        assert_eq!(offered(Some("0,1"), Some(&granted)).unwrap(), "0:v100 1:a100 ");
        assert_eq!(offered(None, Some(&granted)).unwrap(), "2:v100 5:a100 ");
        assert_eq!(offered(Some("0,1"), Some(&[])).unwrap(), "");
    }

    #[test]
    fn outside_slurm_the_visible_devices_are_respected() {
        assert_eq!(offered(None, None), None);
        assert_eq!(offered(Some(""), None).unwrap(), "");
        assert_eq!(offered(Some("1, GPU-ab,-1,2"), None).unwrap(), "1: GPU-ab: ");
    }
}
