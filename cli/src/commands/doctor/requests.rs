//! Whether Slurm would ever start a pool's lease, or the successor.
//!
//! `sbatch --test-only` is not enough: it accepts jobs beyond a limit, which then wait for ever.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use ebbtide_manager::config::{Pool, Successor};
use ebbtide_slurm::{Access, Gres, Partition, option_value, script_options, time_option};
use itertools::{Itertools, chain};

use super::scheduling::Slurm;
use super::{Check, Finding};
use crate::{output, time};

/// What is wrong, and its remedy.
type Flaw = (String, String);

/// Where a pool's leases go.
pub fn partitions<'a>(slurm: &'a Slurm, pool: &Pool) -> Vec<&'a Partition> {
    let options = pool.request(None).options();
    slurm.site.partitions_meant_by(option_value(&options, "--partition", Some("-p")))
}

/// `manager` are the terms on which the manager's job runs.
pub async fn pool(slurm: &Slurm, pool: &Pool, manager: Option<&Access>) -> Finding {
    let (check, name) = (Check("Pool"), &pool.name);
    let tested = async {
        let offer = pool.offer(&slurm.site);
        let request = pool.request(offer.as_ref());
        let options = request.options();
        let access = admission(slurm, &options)?;
        let offer = offer.as_ref().ok_or_else(|| no_such_gpus(slurm, pool))?;
        let gpus = match &offer.gres {
            Gres::Typed(gpu_type) => format!("gres/gpu:{gpu_type}"),
            Gres::Untyped => "gres/gpu".into(),
            Gres::Unmanaged => String::new(),
        };
        let asked = |option| options.iter().any(|word| word.starts_with(option));
        let sizes = [
            ("gpus", &*gpus, Some(pool.gpus.into())),
            (
                "cpus",
                "cpu",
                request.resources.cpus.map(u64::from).filter(|_| asked("--cpus-per-t")),
            ),
            ("memory_mib", "mem", request.resources.memory_mib.filter(|_| asked("--mem="))),
        ];
        for (key, resource, size) in sizes {
            if let Some((limit, size)) = access.limits.on_a_job(resource).zip(size)
                && size > limit.value.into()
            {
                let found = format!("a lease with {key} = {size} exceeds {limit}");
                return Err((found, format!("set `{key}` to {} or less", limit.value)));
            }
        }
        if let Some(limit) = manager.and_then(|it| access.limits.barring_leases(&it.limits)) {
            return Err((
                format!("{limit} leaves no room for a lease beside the manager's job"),
                "run the manager on a login node, or hold nodes with `ebbtide init --nodes`".into(),
            ));
        }
        let arguments = chain(options, ["--wrap=true".into()]).collect_vec();
        match ebbtide_slurm::try_out(&arguments).await {
            Ok(start) => Ok(Some((request.time_limit, start))),
            Err(refusal) if slurm.site.explains(&refusal, &offer.nodes) => Ok(None),
            Err(refusal) => Err((
                refusal.to_string(),
                format!(
                    "change the pool until this passes: sbatch --test-only {}",
                    line(&arguments)
                ),
            )),
        }
    };
    match tested.await {
        Ok(_) if pool.most_nodes == 0 => {
            check.warning(format!("{name}: it may lease no node"), "raise `most_nodes`")
        }
        Ok(Some((length, start))) => {
            let (gpus, length) = (output::count(pool.gpus, "GPU"), time::rough(length.into()));
            let wait = start.and_then(|start| start.duration_since(SystemTime::now()).ok());
            let wait = wait.map(|wait| format!(", to start in about {}", time::rough(wait.into())));
            let found = format!("{name}: Slurm takes a lease of {gpus} for {length}");
            check.ok(found + &wait.unwrap_or_default())
        }
        Ok(None) => {
            let found = format!("{name}: its nodes are down, drained or being powered off");
            check.warning(found, "leases wait for them; see `sinfo`, and run this again")
        }
        Err((found, remedy)) => check.fault(format!("{name}: {found}"), remedy),
    }
}

fn no_such_gpus(slurm: &Slurm, pool: &Pool) -> Flaw {
    let partitions = partitions(slurm, pool);
    let gpus = partitions.iter().flat_map(|it| slurm.site.nodes_of(it)).flat_map(|it| &it.gpus);
    let offered =
        gpus.unique().map(|(name, n)| format!("{n} {}", name.as_deref().unwrap_or("gpu")));
    let names = partitions.iter().map(|partition| &partition.name).join(", ");
    let remedy = match offered.collect_vec().join(", ") {
        none if none.is_empty() => "name a `partition` with GPUs; see `sinfo -o '%P %G %f'`".into(),
        offered => format!("set `gpus` and `gpu_type` to what a node there has: {offered}"),
    };
    (format!("no node of {names} has {} {}", pool.gpus, pool.gpu_type), remedy)
}

/// The finding, and the terms on which it runs.
pub async fn successor(slurm: &Slurm, successor: &Successor) -> (Finding, Option<Access>) {
    let (check, arguments) = (Check("Successor"), &successor.sbatch_args);
    let script = arguments.iter().enumerate().find_map(|(index, word)| {
        let text = Path::new(word).is_file().then(|| fs::read_to_string(word).ok())??;
        text.starts_with("#!").then_some((index, word, text))
    });
    let options = script.as_ref().map_or_else(
        || arguments.clone(),
        |(index, _, text)| chain(script_options(text), arguments[..*index].to_vec()).collect(),
    );
    let access = match admission(slurm, &options) {
        Ok(access) => access,
        Err((found, remedy)) => return (check.fault(found, remedy), None),
    };
    let partitions =
        slurm.site.partitions_meant_by(option_value(&options, "--partition", Some("-p")));
    let nodes = partitions.iter().flat_map(|partition| slurm.site.nodes_of(partition));
    let nodes = nodes.map(|node| node.name.clone()).collect_vec();
    let finding = match (ebbtide_slurm::try_out(arguments).await, script) {
        (Err(refusal), _) if slurm.site.explains(&refusal, &nodes) => check.warning(
            "its nodes are down, drained or being powered off",
            "it would wait for them; see `sinfo`, and run this again",
        ),
        (Err(refusal), _) => check.fault(
            refusal,
            format!(
                "change `sbatch_args` until this passes: sbatch --test-only {}",
                line(arguments)
            ),
        ),
        (Ok(_), Some((_, path, _))) if Path::new(path).is_relative() => check.warning(
            format!("{path} is found only if the manager runs in this folder"),
            "give the script's absolute path in `sbatch_args`",
        ),
        (Ok(_), _) => check.ok("Slurm takes it"),
    };
    (finding, Some(access))
}

/// Checks the partition, the account, the QOS and the time among sbatch's `options`.
fn admission(slurm: &Slurm, options: &[String]) -> Result<Access, Flaw> {
    let value = |long, short| option_value(options, long, Some(short));
    let named = value("--partition", "-p");
    let choice = || {
        let names = slurm.site.partitions.iter().map(|partition| &partition.name).join(", ");
        format!("name one of: {names}")
    };
    let exists = |name: &&str| slurm.site.partitions.iter().any(|it| it.name == *name);
    if let Some(name) = named.iter().flat_map(|names| names.split(',')).find(|it| !exists(it)) {
        return Err((format!("there is no partition {name}"), choice()));
    }
    let enter = |partition: &Partition| {
        let access = slurm.user.access(partition, value("--account", "-A"), value("--qos", "-q"));
        let access = access.map_err(|why| {
            let found = format!("the partition {} is closed to it: {why}", partition.name);
            (found, "name a partition that is up, and an account and a QOS that it takes".into())
        })?;
        if let Some(qos) = &access.needed_qos {
            let found = format!("the partition {} does not take your default QOS", partition.name);
            return Err((found, format!("add \"--qos={qos}\" to `sbatch_args`")));
        }
        match access.limits.on_a_job("time").zip(time_option(options)) {
            Some((limit, time)) if time.as_secs() > limit.value.into() => Err((
                format!("its time limit of {} exceeds {limit}", time::rough(time.into())),
                format!("lower it to {}", time::rough(access.limits.cap_time(time).into())),
            )),
            _ => Ok(access),
        }
    };
    // Of several partitions, one that takes the job is enough.
    let entries = slurm.site.partitions_meant_by(named).into_iter().map(enter);
    let entry = entries.find_or_first(Result::is_ok);
    entry.unwrap_or_else(|| Err(("the site has no default partition".into(), choice())))
}

fn line(arguments: &[String]) -> String {
    arguments.iter().map(|word| output::quoted(word)).join(" ")
}
