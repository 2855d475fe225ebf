//! What becomes of a pasted launcher. tests/test_launchers.py runs the real ones.

use crate::rig::Rig;

#[test]
fn a_job_without_a_size_takes_its_launchers() {
    let rig = Rig::new();
    for (line, size) in [
        ("torchrun --standalone --nproc_per_node=2 train.py --nproc_per_node=9", Some(2)),
        ("env A=1 python3 -u -m torch.distributed.run --nnodes 2 --nproc-per-node 4 a.py", Some(8)),
        ("uv run accelerate launch --num_processes 3 train.py", Some(3)),
        ("sh -c cd~.;torchrun~--nproc_per_node=4~train.py", Some(4)),
        ("torchrun --nproc_per_node=gpu train.py", None),
        ("python train.py torchrun --nproc_per_node=2", None),
    ] {
        assert_eq!(rig.prepare(None, line).spec.sizes.map(|sizes| sizes.max), size, "{line}");
    }
    let notes = rig.prepare(Some(4), "torchrun --nproc_per_node=2 train.py").notes;
    assert_eq!(notes, ["torchrun will start one process for each GPU, not 2 in all"]);
}

#[test]
fn a_launcher_that_cannot_be_given_the_jobs_ranks_is_refused_with_the_line_to_use() {
    let rig = Rig::new();
    for line in [
        "srun -n 2 python train.py --lr 1",
        "/usr/bin/mpirun -np 2 python train.py --lr 1",
        "deepspeed --num_gpus 2 train.py --lr 1",
        "conda run -n a bash -c cd~x;~deepspeed~train.py~--lr~1",
        "apptainer exec --nv a.sif torchrun --nproc_per_node 2 train.py --lr 1",
        "sh -c PYTHONPATH=.~torchrun~train.py~--lr~1",
    ] {
        let refusal = rig.refusal(Some(2), line);
        assert!(refusal.contains("python train.py --lr 1`"), "{refusal}");
    }
    assert!(rig.refusal(Some(1), "srun python train.py").contains("srun"));
}

#[test]
fn a_launchers_name_elsewhere_is_no_launcher() {
    let rig = Rig::new();
    for line in [
        "python train.py --launcher srun",
        "conda run -n deepspeed python -m train deepspeed",
        "sh -c echo~mpirun~#~srun",
        "sh -c MODE=deepspeed~TITLE='deepspeed~test'~python~train.py",
        "pip install deepspeed",
        "sh -c conda~activate~deepspeed;uv~pip~install~deepspeed;python~train.py",
    ] {
        assert!(!rig.prepare(Some(2), line).spec.per_node, "{line}");
    }
    rig.prepare(Some(1), "mpirun -np 4 python train.py");
}

#[test]
fn a_script_with_a_launcher_spans_nodes_only_if_nothing_else_would_be_repeated() {
    let rig = Rig::new();
    let setup = "set -e; source env.sh; conda activate a\nmkdir -p out; echo hi >&2 2>/dev/null\n";
    for (rest, one_node) in [
        ("torchrun train.py", false),
        ("python --version; git rev-parse HEAD; sleep 1; ls; torchrun train.py", false),
        ("git pull; torchrun train.py", true),
        ("torchrun train.py && python eval.py", true),
        ("torchrun a.py; torchrun b.py", true),
        ("for i in 1 2; do torchrun a.py; done", true),
        ("torchrun a.py; echo done >> results", true),
    ] {
        rig.write("run.sh", format!("{setup}{rest}"));
        let prepared = rig.prepare(Some(2), "bash run.sh");
        assert_eq!((prepared.spec.per_node, prepared.one_node), (true, one_node), "{rest}");
    }
}

#[test]
fn the_scripts_that_a_script_calls_or_sources_are_read_too() {
    let rig = Rig::new();
    rig.write("inner.sh", "./inner.sh; source env.sh; torchrun train.py");
    rig.write("job", "#!/bin/sh\n#SBATCH -N2 --gres=gpu:2\nsrun bash inner.sh");
    rig.write("env.sh", "[ $PYTHONPATH ] || PYTHONPATH=src\nlaunch() { mpirun $@; }");
    assert!(!rig.prepare(None, "job").one_node);

    rig.write("env.sh", "export PYTHONPATH=src");
    assert!(rig.refusal(None, "job").contains("in env.sh, `PYTHONPATH=src` drops"));
    rig.write("inner.sh", "deepspeed train.py");
    assert!(rig.refusal(Some(2), "sh -c ./inner.sh").contains("python train.py`"));
}

#[test]
fn a_script_that_starts_ranks_does_not_pass_for_one() {
    let rig = Rig::new();
    let prepared =
        rig.prepare(Some(2), "sh -c echo~$WORLD_SIZE;~env|grep~-c~^R.NK=;exit~0;torchrun");
    assert_eq!(rig.lines(&prepared, &[2], 0), ["0", "2"]);
}

#[test]
fn several_launchers_on_one_node_keep_their_own_ranks() {
    let rig = Rig::new();
    for (launchers, ranks) in [("torchrun a.py", "given"), ("torchrun a.py & torchrun b.py", "")] {
        rig.write("run.sh", format!("touch x; echo ${{EBBTIDE_RANKS:+given}}; exit; {launchers}"));
        assert_eq!(rig.lines(&rig.prepare(Some(2), "sh run.sh"), &[2], 0), [ranks]);
    }
}
