//! Which of the machine's GPUs an agent may use.

use std::env;

use ebbtide_agent::{GpuName, GrantedGpu};
use ebbtide_slurm::{Gpu, Grant};
use itertools::Itertools;

/// Give no `grant` where Slurm does not manage the GPUs. `None` is all that the machine has.
pub fn granted(grant: Option<&Grant>) -> Option<Vec<GrantedGpu>> {
    granted_gpus(|name| env::var(name).ok(), grant.map(|grant| grant.gpus.as_slice()))
}

fn granted_gpus(
    variable: impl Fn(&str) -> Option<String>,
    held: Option<&[Gpu]>,
) -> Option<Vec<GrantedGpu>> {
    // Under Slurm these name the step's GPUs as it sees them. `AutoDetect=rsmi` sets only the second.
    let visible = (variable("CUDA_VISIBLE_DEVICES").map(|list| names(&list, GpuName::Cuda)))
        .or_else(|| variable("ROCR_VISIBLE_DEVICES").map(|list| names(&list, GpuName::Rocr)));
    let Some(held) = held else {
        return Some(
            visible?.into_iter().map(|name| GrantedGpu { name, gpu_type: None }).collect(),
        );
    };
    // Unlike the names, these indices are not renumbered by a cgroup.
    let of_step = variable("SLURM_STEP_GPUS").and_then(|list| {
        let gpu = |index: &str| held.iter().find(|gpu| index.parse() == Ok(gpu.index));
        list.split(',').map(gpu).collect::<Option<Vec<_>>>()
    });
    let by_index = |gpu: &&Gpu| GpuName::Cuda(gpu.index.to_string());
    let all = || held.iter().collect_vec();
    let visible = visible
        .unwrap_or_else(|| of_step.clone().unwrap_or_else(all).iter().map(by_index).collect());
    let of_step = of_step.filter(|gpus| gpus.len() == visible.len());
    // Of GPUs of several types, the names alone do not tell which are left.
    let types_are_known = of_step.is_some()
        || visible.len() >= held.len()
        || held.iter().map(|gpu| &gpu.gpu_type).all_equal();
    let seen = visible.into_iter().zip(of_step.unwrap_or_else(all)).collect_vec();

    let missing = held.iter().filter(|gpu| seen.iter().all(|(_, seen)| seen.index != gpu.index));
    let missing = missing.map(|gpu| (GpuName::Missing(gpu.index), gpu)).collect_vec();
    let typed = |(name, gpu): (GpuName, &Gpu)| GrantedGpu {
        name,
        gpu_type: gpu.gpu_type.clone().filter(|_| types_are_known),
    };
    Some(seen.into_iter().chain(missing).map(typed).collect())
}

/// As for CUDA, the list ends at the first entry that names no device, such as -1.
fn names(list: &str, name: fn(String) -> GpuName) -> Vec<GpuName> {
    let is_device = |name: &&str| {
        name.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-")
    };
    list.split(',').map(str::trim).take_while(is_device).map(String::from).map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CUDA: &str = "CUDA_VISIBLE_DEVICES";
    const ROCR: &str = "ROCR_VISIBLE_DEVICES";
    const STEP: &str = "SLURM_STEP_GPUS";
    const MIXED: Option<&[(u64, &str)]> = Some(&[(2, "v100"), (5, "a100")]);

    fn offered(variables: &[(&str, &str)], held: Option<&[(u64, &str)]>) -> Option<String> {
        let gpu = |&(index, gpu_type): &(u64, &str)| Gpu { index, gpu_type: Some(gpu_type.into()) };
        let held = held.map(|gpus| gpus.iter().map(gpu).collect_vec());
        let variable = |name: &str| Some(variables.iter().find(|set| set.0 == name)?.1.into());
        let show = |gpu: GrantedGpu| {
            let name = match gpu.name {
                GpuName::Cuda(name) => name,
                GpuName::Rocr(name) => format!("amd{name}"),
                GpuName::Missing(index) => format!("missing{index}"),
            };
            format!("{name}:{}", gpu.gpu_type.unwrap_or_default())
        };
        Some(granted_gpus(variable, held.as_deref())?.into_iter().map(show).join(" "))
    }

    #[test]
    fn under_slurm_only_granted_gpus_are_offered_and_as_the_step_numbers_them() {
        assert_eq!(offered(&[(CUDA, "0,1")], MIXED).unwrap(), "0:v100 1:a100");
        assert_eq!(offered(&[], MIXED).unwrap(), "2:v100 5:a100");
        assert_eq!(offered(&[(CUDA, "0,1")], Some(&[])).unwrap(), "");
    }

    #[test]
    fn amd_gpus_go_by_rocrs_numbers_where_slurm_sets_only_those() {
        assert_eq!(offered(&[(ROCR, "0,1")], MIXED).unwrap(), "amd0:v100 amd1:a100");
        assert_eq!(offered(&[(ROCR, "0,1"), (CUDA, "0,1")], MIXED).unwrap(), "0:v100 1:a100");
    }

    #[test]
    fn gpus_that_the_job_holds_and_the_step_lacks_are_missing() {
        assert_eq!(offered(&[(CUDA, "0"), (STEP, "5")], MIXED).unwrap(), "0:a100 missing2:v100");
        assert_eq!(offered(&[(STEP, "5")], MIXED).unwrap(), "5:a100 missing2:v100");
        let alike: &[_] = &[(0, "t4"), (1, "t4")];
        assert_eq!(offered(&[(CUDA, "0")], Some(alike)).unwrap(), "0:t4 missing1:t4");
        assert_eq!(offered(&[(CUDA, "")], Some(alike)).unwrap(), "missing0:t4 missing1:t4");
    }

    #[test]
    fn a_type_is_not_guessed_when_slurm_does_not_say_which_gpu_is_left() {
        assert_eq!(offered(&[(CUDA, "0"), (STEP, "7")], MIXED).unwrap(), "0: missing5:");
    }

    #[test]
    fn without_a_grant_the_visible_devices_are_respected() {
        assert_eq!(offered(&[], None), None);
        assert_eq!(offered(&[(CUDA, "")], None).unwrap(), "");
        assert_eq!(offered(&[(CUDA, "1, GPU-ab,-1,2")], None).unwrap(), "1: GPU-ab:");
    }
}
