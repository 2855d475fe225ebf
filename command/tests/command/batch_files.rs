//! Files that were written for sbatch.

use ebbtide_command::prepare;
use ebbtide_proto::v1::demand::Gpu;
use ebbtide_proto::v1::{self, JobSpec};

use crate::rig::Rig;

fn with_file(options: &str, body: &str) -> Rig {
    let rig = Rig::new();
    rig.write("job", format!("#!/bin/bash -e\n#SBATCH {options}\n{body}\n"));
    rig
}

#[test]
fn its_lines_fill_in_what_the_submitter_leaves_open() {
    let options = "-J a -o b -t 90 --gres=gpu:v100:3 -c 4 --mem=3G --qos high";
    let rig = with_file(options, "true\n#SBATCH --mem=9G");
    for line in ["job", "./job", "bash job"] {
        let prepared = rig.prepare(None, line);
        let JobSpec { name, output, duration, sizes, demand, per_node, .. } = prepared.spec;
        assert_eq!((&*name, &*output, duration.unwrap().seconds), ("a", "b", 5400));
        assert_eq!((sizes.unwrap().max, per_node, prepared.one_node), (3, true, true));
        let gpu_types = vec!["v100".into()];
        assert_eq!(
            demand,
            Some(v1::Demand { gpu: None, cpus: 1.333, memory_mib: 1024, gpu_types })
        );
        assert!(prepared.notes[0].starts_with("`#SBATCH --mem=9G` in job is ignored"));
        assert_eq!(prepared.notes[1], "ignored in job: --qos high");
    }
    let spec = prepare(JobSpec { name: "mine".into(), ..rig.spec(Some(6), "job") }).unwrap().spec;
    assert_eq!((&*spec.name, spec.sizes.unwrap().max), ("mine", 6));
    assert_eq!(spec.demand.unwrap().memory_mib, 1024);
}

#[test]
fn one_that_asks_for_no_gpu_gets_none() {
    let rig = with_file("-n 2 -c 3", "true");
    let demand = rig.prepare(None, "job").spec.demand.unwrap();
    assert_eq!((demand.gpu, demand.cpus), (Some(Gpu::GpuShare(0.0)), 6.0));
    assert_eq!(rig.prepare(Some(2), "job").spec.demand.unwrap().gpu, None);
}

#[test]
fn one_that_sbatch_would_refuse_is_refused() {
    assert!(with_file("--mem=lots", "").refusal(None, "job").contains("--mem=lots"));
    let rig = Rig::new();
    for (text, fault) in [
        ("#!/bin/sh\r\n#SBATCH -c 1\r\ntrue", "Windows line ends"),
        ("#!/bin/sh\n#SBATCH -c 1\ntrue\r\n", "Windows line ends"),
        ("#!/bin/sh\r#SBATCH -c 1\rtrue", "Mac line ends"),
        ("\u{feff}#!/bin/sh\n#SBATCH -c 1\ntrue", "byte order mark"),
    ] {
        rig.write("job", text);
        for line in ["job", "bash job"] {
            assert!(rig.refusal(None, line).contains(fault), "{text:?}");
        }
    }
}

#[test]
fn lines_that_all_come_too_late_are_not_dropped_in_silence() {
    let rig = Rig::new();
    rig.write("job", "#!/bin/sh\nset -e\n#SBATCH --gpus=2\ntrue");
    assert!(rig.prepare(None, "./job").notes[0].contains("--gpus=2` in job is ignored"));
}

#[test]
fn slurms_own_srun_is_refused() {
    let refusal = with_file("-n2", "/usr/bin/srun hostname").refusal(None, "job");
    assert!(refusal.contains("write srun without its folder"));
}

#[test]
fn it_runs_once_with_slurms_variables_in_the_folder_that_it_names() {
    let body = "echo $SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_GPUS_ON_NODE $SLURM_CPUS_PER_TASK \
                ${SLURM_NTASKS-unset} ${PWD#$SLURM_SUBMIT_DIR} $(scontrol show hostnames) $1";
    let rig = with_file("--gres=gpu:2 -c 4 --chdir=sub", body);
    rig.write("sub/file", "");
    let prepared = rig.prepare(None, "job {size}");
    assert_eq!(rig.lines(&prepared, &[2], 0), ["7 job 2 4 unset /sub first 2"]);
}

#[test]
fn srun_starts_the_tasks_of_its_node() {
    let task = "sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $CUDA_VISIBLE_DEVICES'";
    let rig =
        with_file("-N2 --ntasks-per-node=2 --gpus-per-task=1", &format!("srun -lu -p gpu {task}"));
    let prepared = rig.prepare(None, "job");
    assert!(!prepared.one_node);
    assert_eq!(rig.lines(&prepared, &[1, 3], 0), ["0 0 4 g0"]);
    assert_eq!(rig.lines(&prepared, &[1, 3], 1), ["1 0 4 g0", "2 1 4 g1", "3 2 4 g2"]);

    let rig = with_file("-G2 -N1", &format!("srun {task}\nsrun -n2 --gres gpu:2 -c1 -- {task}"));
    let lines = rig.lines(&rig.prepare(None, "job"), &[2], 0);
    assert_eq!(lines, ["0 0 1 g0,g1", "0 0 2 g0,g1", "1 1 2 g0,g1"]);
}

#[test]
fn srun_exits_with_its_tasks_highest_code_and_passes_a_stop_signal_on() {
    let rig = with_file("-n3", "srun sh -c 'exit $((SLURM_PROCID % 2 * 5))'");
    assert_eq!(rig.run(&rig.prepare(None, "job"), &[1], 0).status.code(), Some(5));

    let task = "trap 'echo saved; exit' USR1; touch $SLURM_PROCID; while sleep 0.01; do :; done";
    let body = "srun sh task & until [ -e 0 -a -e 1 ]; do sleep 0.01; done; kill -USR1 $!; wait $!";
    let rig = with_file("-n2", body);
    rig.write("task", task);
    assert_eq!(rig.lines(&rig.prepare(None, "job"), &[1], 0), ["saved", "saved"]);
}

#[test]
fn a_signal_that_comes_while_the_tasks_start_reaches_them_all() {
    let task = "[ $SLURM_LOCALID = 0 ] && kill -USR1 $PPID; sleep 20 >&- 2>&-; echo survived";
    let rig = with_file("-n16", "srun sh task");
    rig.write("task", task);
    let output = rig.run(&rig.prepare(None, "job"), &[1], 0);
    assert!(output.status.code() == Some(138) && output.stdout.is_empty(), "{output:?}");
}

#[test]
fn an_srun_that_cannot_be_honoured_fails_the_job_whatever_the_file_does_next() {
    for option in ["--gres=gpu:1", "--multi-prog", "-n many"] {
        let rig = with_file("--gres=gpu:2", &format!("srun {option} echo ran || true"));
        let output = rig.run(&rig.prepare(None, "job"), &[2], 0);
        assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
        assert!(output.stderr.starts_with(b"ebbtide: srun -"), "{output:?}");
    }
}

#[test]
fn one_for_several_nodes_is_refused_if_each_node_would_repeat_its_work() {
    let head = "nodes=($(scontrol show hostnames $SLURM_JOB_NODELIST))\n\
                ip=$(srun -N1 -n1 -w \"$nodes\" hostname --ip-address)\n";
    let options = "-N2 --gres=gpu:2";
    for body in [
        "srun torchrun --nnodes 2 \\\n --rdzv_endpoint $ip:29500 train.py",
        "export RUN=\"accelerate launch \\\n --num_machines 2\"\nsrun bash -c \"$RUN train.py\"",
    ] {
        assert!(!with_file(options, &format!("{head}{body}")).prepare(None, "job").one_node);
    }
    for (body, cause) in [
        ("rm -rf out\nsrun torchrun train.py", "also has `rm -rf out`"),
        ("srun python prepare.py\nsrun torchrun a.py", "also has `srun torchrun a.py`"),
        ("srun python train.py", "neither a launcher nor a task for each GPU"),
    ] {
        let rig = with_file(options, body);
        assert!(rig.refusal(None, "job").contains(cause), "{body}");
        prepare(JobSpec { per_node: true, ..rig.spec(None, "job") }).unwrap();
    }
}

#[test]
fn its_lines_count_behind_env_too() {
    let rig = with_file("-J named", "echo $X $SLURMD_NODENAME");
    for line in ["env X=1 bash job", "env X=1 ./job"] {
        let prepared = rig.prepare(None, line);
        assert_eq!(prepared.spec.name, "named");
        assert_eq!(rig.lines(&prepared, &[1], 0), ["1 here"]);
    }
}

#[test]
fn one_that_would_act_on_an_empty_variable_of_slurms_is_refused() {
    for body in ["ls $SLURM_TMPDIR/*", "D=\"${SLURM_TMPDIR}/a\"", "echo a > $SLURM_TMPDIR/b"] {
        assert!(
            with_file("-c 1", body).refusal(None, "job").contains("$SLURM_TMPDIR would be empty")
        );
    }
    for body in [
        "echo on $SLURM_JOB_PARTITION # ls $SLURM_TMPDIR",
        "ls ${SLURM_TMPDIR:-/tmp} $SLURM_SUBMIT_DIR/$SLURM_JOB_ID",
        "SLURM_TMPDIR=$(mktemp -d); ls $SLURM_TMPDIR",
    ] {
        with_file("-c 1", body).prepare(None, "job");
    }
}

#[test]
fn lines_that_change_what_runs_or_when_are_not_ignored() {
    let rig = with_file("--export=ALL,LR=0.3 --hold", "echo $LR");
    let prepared = rig.prepare(None, "job");
    assert_eq!((prepared.spec.hold, rig.lines(&prepared, &[1], 0)), (true, vec!["0.3".into()]));
    assert!(with_file("-d afterok:1", "").refusal(None, "job").contains("--after"));
    assert!(rig.refusal(None, "sbatch job").contains("`ebbtide submit job`"));
}

#[test]
fn an_index_that_would_not_be_filled_in_and_a_choice_of_gpus_are_named() {
    let rig = Rig::new();
    let array = JobSpec { array: "0-3".into(), ..rig.spec(None, "echo --out={index:03d}") };
    assert!(prepare(array).err().unwrap().to_string().contains("takes no format"));
    assert!(rig.prepare(None, "echo {index}").notes[0].contains("there is no --array"));
    let notes = rig.prepare(None, "env CUDA_VISIBLE_DEVICES=0,1 true").notes;
    assert!(notes[0].contains("other jobs' GPUs"));
}
