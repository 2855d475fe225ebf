//! What an agent needs to start one worker. docs/training-protocol.md lists the variables.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use ebbtide_command::Start;
use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Job, Position, Worker};
use ebbtide_scheduler::{GpuNeed, Resize};

use super::duration;
use super::job::checkpoint_dir;
use crate::engine::Core;
use crate::model::Program;
use crate::state_folder::StateFolder;

/// Below Linux's ephemeral ports, so that no outgoing connection is in the way.
const MASTER_PORTS: Range<u64> = 20_000..32_000;

pub fn launch(
    core: &Core,
    job: &Job,
    worker: &Worker,
    program: &Program,
    token: String,
) -> Option<v1::Launch> {
    let position = &worker.position;
    let gpu_share = gpu_share(core, job, worker);
    let mut variables = variables(core, job, worker, program, token)?;
    variables.extend(gpu_share.map(|share| ("EBBTIDE_GPU_SHARE".into(), share.to_string())));
    let master = variables.get("MASTER_ADDR")?.clone();
    let bundle = program.setup.bundle.as_ref();
    let mut launch = v1::Launch {
        command: Some(v1::Command {
            argv: program.argv.clone(),
            directory: program.directory.clone(),
            umask: program.umask,
            // A job may submit another, which must not take the first one's for its own.
            environment: (program.environment.iter())
                .filter(|(name, _)| !OPTIONAL_VARIABLES.contains(&name.as_str()))
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect(),
        }),
        variables,
        visible_devices: position.visible_devices.iter().map(ToString::to_string).collect(),
        own_devices: worker.devices().map(ToString::to_string).collect(),
        log_file: format!("{}/{}.log", StateFolder::log_folder(job.id), worker.id.serial),
        log_limit_bytes: u64::from(core.config().jobs.log_limit_mib) << 20,
        stop_signal: program.stop_signal.clone(),
        stop_grace: duration(job.spec.stop_grace),
        gpu_share,
        output_file: program.output.clone().unwrap_or_default(),
        bundle: bundle.map(|name| format!("{}/{name}", StateFolder::BUNDLES)).unwrap_or_default(),
    };
    let start = Start {
        job: job.id.0,
        member: job.array.map(|member| (member.array.0, member.index)),
        name: &program.name,
        is_rigid: job.spec.resize == Resize::Never,
        restart_count: position.restart_count,
        size: position.world_size,
        rank: position.rank,
        local_rank: position.local_rank,
        ranks: if job.spec.per_node { position.local_world_size } else { 1 },
        node: position.group_rank,
        nodes: position.group_world_size,
        node_name: worker.node.as_str(),
        master: &master,
        cpus_per_rank: job.spec.demand.cpus.as_f64(),
    };
    program.setup.apply(&mut launch, &start);
    Some(launch)
}

fn variables(
    core: &Core,
    job: &Job,
    worker: &Worker,
    program: &Program,
    token: String,
) -> Option<BTreeMap<String, String>> {
    let Position { master, generation, restart_count, .. } = &worker.position;
    let host = |node| Some(core.cluster.node(node)?.inventory.host.clone());
    let resize = match job.spec.resize {
        Resize::Never => "never",
        Resize::InPlace => "in-place",
        Resize::Restart => "restart",
    };
    let threads = program.environment.get("OMP_NUM_THREADS").cloned();
    let threads =
        threads.unwrap_or_else(|| (job.spec.demand.cpus.milli() / 1000).max(1).to_string());
    let always = [
        ("RANK", worker.position.rank.to_string()),
        ("WORLD_SIZE", worker.position.world_size.to_string()),
        ("LOCAL_RANK", worker.position.local_rank.to_string()),
        ("LOCAL_WORLD_SIZE", worker.position.local_world_size.to_string()),
        ("GROUP_RANK", worker.position.group_rank.to_string()),
        ("GROUP_WORLD_SIZE", worker.position.group_world_size.to_string()),
        ("MASTER_ADDR", host(master).unwrap_or_else(|| master.to_string())),
        ("MASTER_PORT", master_port(&token, *generation).to_string()),
        ("TORCHELASTIC_RUN_ID", format!("ebbtide-{}", job.id)),
        ("TORCHELASTIC_RESTART_COUNT", restart_count.to_string()),
        ("OMP_NUM_THREADS", threads),
        // Two leases on one host cannot open each other's GPUs, which NCCL would try.
        ("NCCL_HOSTID", worker.node.to_string()),
        ("EBBTIDE_JOB_ID", job.id.to_string()),
        ("EBBTIDE_WORKER_ID", worker.id.serial.to_string()),
        ("EBBTIDE_JOB_TOKEN", token),
        ("EBBTIDE_RESIZE", resize.into()),
        ("EBBTIDE_GENERATION", generation.to_string()),
        ("EBBTIDE_HOST", host(&worker.node)?),
        ("EBBTIDE_STOP_SIGNAL", program.stop_signal.clone()),
        ("EBBTIDE_CHECKPOINT_DIR", checkpoint_dir(job, program, &core.context.folder)),
    ];
    let interval = program.checkpoint_interval.map(|interval| interval.secs().to_string());
    let chosen = [
        ("EBBTIDE_CHECKPOINT_INTERVAL_S", interval),
        ("EBBTIDE_CHECKPOINTS_KEPT", program.checkpoints_kept.map(|kept| kept.to_string())),
        ("EBBTIDE_ARRAY_ID", job.array.map(|member| member.array.to_string())),
        ("EBBTIDE_ARRAY_INDEX", job.array.map(|member| member.index.to_string())),
    ];
    let chosen = chosen.into_iter().filter_map(|(name, value)| Some((name, value?)));
    Some(always.into_iter().chain(chosen).map(|(name, value)| (name.into(), value)).collect())
}

fn gpu_share(core: &Core, job: &Job, worker: &Worker) -> Option<f64> {
    let need = Some(job.spec.demand.gpu).filter(|&need| need != GpuNeed::Whole)?;
    let (id, node) = (worker.devices().next()?, core.cluster.node(&worker.node)?);
    let device = node.inventory.devices.iter().find(|device| device.id == *id)?;
    Some(need.share_of(device.memory)?.as_f64())
}

const OPTIONAL_VARIABLES: [&str; 5] = [
    "EBBTIDE_ARRAY_ID",
    "EBBTIDE_ARRAY_INDEX",
    "EBBTIDE_CHECKPOINT_INTERVAL_S",
    "EBBTIDE_CHECKPOINTS_KEPT",
    "EBBTIDE_GPU_SHARE",
];

/// The same for all workers of one start, and otherwise as good as random. A job that finds it
/// taken fails, and gets another on its retry.
fn master_port(job_token: &str, generation: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    (job_token, generation).hash(&mut hasher);
    MASTER_PORTS.start + hasher.finish() % (MASTER_PORTS.end - MASTER_PORTS.start)
}
