"""`job.sharded` without a manager. tests/test_resharding.py resizes it in place."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import ebbtide.torch
import sharded
from ebbtide import EbbtideError
from ebbtide.torch._checkpoints import Checkpoints, Stamp
from ebbtide.torch._group import Group
from ebbtide.torch._sharded import checkpoints
from ebbtide.torch._sharded.model import ShardedModel
from ebbtide.torch._sharded.shards import Outline, Slice
from ebbtide.torch._watchdog import Watchdog

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("micro", "weighs"),
    [
        pytest.param(0, 0, marks=pytest.mark.full),
        (2, 0),
        (0, 1),
        pytest.param(1, 1, marks=pytest.mark.full),
    ],
)
def test_one_worker_that_is_paused_ends_as_plain_pytorch_does(micro, weighs, pausing):
    options = {"steps": 8, "micro": micro, "weighs": weighs}
    result = pausing(lambda job, pause: sharded.train(job, pause, **options), at=[2, 5])
    torch.testing.assert_close(result, sharded.train(None, **options), rtol=0, atol=1e-12)


def test_pytorch_opens_a_checkpoint_and_a_damaged_one_is_passed_over(pausing, tmp_path, logged):
    def train(job, pause):
        for shard in tmp_path.glob("*step6.dir/rank0/*.distcp"):
            shard.write_bytes(shard.read_bytes()[:-1] + b"?")
        return sharded.train(job, pause, steps=8)

    weights = pausing(train, at=[2, 5])[0]
    torch.testing.assert_close(weights, sharded.train(None, steps=8)[0], rtol=0, atol=1e-12)
    assert "fails its checksum" in logged()
    loaded = {"model": sharded.Net().double().state_dict()}
    dcp.load(loaded, checkpoint_id=next(tmp_path.glob("*step8.dir")), no_dist=True)
    torch.testing.assert_close(loaded["model"], weights, rtol=0, atol=0)


def test_a_checkpoint_that_lacks_a_part_is_given_up_with_a_warning(tmp_path, logged):
    writer = checkpoints.Writer(Checkpoints(tmp_path, interval=1, kept=1))
    writer.begin(Stamp(1, 1, 1), Slice(0, 2), Outline({}), {"weight": torch.ones(1)})
    writer.settle()
    assert "rank 1 has not written its part" in logged()
    assert not list(tmp_path.iterdir())


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_a_checkpoints_metadata_runs_nothing():
    Path(".metadata").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(EbbtideError, match="its metadata names pathlib"):
        checkpoints.load(Path(), {"weight": torch.ones(1)})
    assert not Path("touched").exists()


def with_optimizer(model):
    return model, torch.optim.SGD(model.parameters())


def on_meta(mesh):
    with torch.device("meta"):
        return with_optimizer(fully_shard(nn.Linear(3, 7), mesh=mesh))


def initialised_shard_by_shard(mesh):
    model, optimizer = on_meta(mesh)
    model.to_empty(device="cpu").reset_parameters()
    nn.init.trunc_normal_(model.bias)
    with torch.no_grad():
        model.weight.add_(torch.randn_like(model.weight))
        model.bias.mul_(torch.empty_like(model.bias).exponential_())
    return model, optimizer


def moved(mesh):
    return with_optimizer(fully_shard(nn.Linear(3, 7).to("cpu"), mesh=mesh))


@pytest.fixture
def newcomer():
    """Builds as a worker that has yet to join does."""

    def make(build, rank=0, size=3):
        if dist.is_initialized():
            dist.destroy_process_group()
        torch.manual_seed(0)
        return ShardedModel(build, CPU, None, Slice(rank, size))

    return make


@pytest.mark.parametrize("build", [initialised_shard_by_shard, moved])
def test_the_first_weights_are_the_same_at_any_size(build, newcomer):
    def weights(model):
        return [parameter.to_local().detach() for parameter in model.module.parameters()]

    parts = [weights(newcomer(build, rank)) for rank in range(3)]
    expected = [torch.cat(shards) for shards in zip(*parts, strict=True)]
    torch.testing.assert_close(weights(newcomer(build, size=1)), expected, rtol=0, atol=0)

    model = newcomer(build, rank=2)
    model.rebuild(Group.fixed(0, CPU, timedelta(seconds=60)), initialise=True)
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)


def test_a_resize_makes_no_whole_weights_and_reads_none_again(newcomer):
    built = []

    def build(mesh):
        layer = nn.Linear(3, 7).to("cpu")
        built.append(layer.weight.device.type)
        dcp.load(fully_shard(layer, mesh=mesh).state_dict(), checkpoint_id="saved", no_dist=True)
        shutil.rmtree("saved", ignore_errors=True)
        return with_optimizer(layer)

    dcp.save(nn.Linear(3, 7).state_dict(), checkpoint_id="saved", no_dist=True)
    newcomer(build).rebuild(Group.fixed(0, CPU, timedelta(seconds=60)))
    assert built == ["cpu", "meta", "meta"]


class Trainer:
    def build(self, mesh):
        self.mesh, (self.model, self.optimizer) = mesh, moved(mesh)
        self.rank, self.tokens = mesh.get_local_rank(), 0
        self.parts = {"optimizers": [self.optimizer]}
        self.model.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda _: self.rate
        )
        return self.model, self.optimizer


def test_what_build_assigns_stays_that_of_its_first_call_unless_it_follows_the_mesh(newcomer):
    trainer, optimizer = Trainer(), None
    trainer.rate = 1.0

    def build(mesh):
        nonlocal optimizer
        model, optimizer = trainer.build(mesh)
        return model, optimizer

    ours = newcomer(build, rank=2)
    trainer.tokens = 9
    ours.rebuild(Group.fixed(0, CPU, timedelta(seconds=60)), initialise=True)
    assert trainer.model is ours.module
    assert trainer.optimizer is trainer.parts["optimizers"][0] is optimizer is ours.optimizer
    assert trainer.model.scheduler.optimizer is ours.optimizer
    assert trainer.mesh is ours.mesh
    assert (trainer.rank, trainer.tokens) == (0, 9)


@pytest.mark.parametrize("in_build", [False, True])
def test_each_worker_takes_its_rows_of_whole_weights(in_build, newcomer):
    weights = nn.Linear(3, 7).state_dict()

    def load(model):
        set_model_state_dict(model, dict(weights), options=StateDictOptions(full_state_dict=True))
        return model

    if in_build:
        model = newcomer(lambda mesh: with_optimizer(load(on_meta(mesh)[0])), rank=1).module
    else:
        model = load(newcomer(moved, rank=1).module)
    assert torch.equal(model.weight.to_local(), weights["weight"][3:6])


def test_tied_weights_stay_tied_when_they_are_loaded_into_a_meta_model(newcomer):
    def build(mesh):
        with torch.device("meta"):
            model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7, bias=False))
        model[1].weight = model[0].weight
        weights = dict.fromkeys(model.state_dict(), torch.ones(7, 3))
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(fully_shard(model, mesh=mesh), weights, options=options)
        return with_optimizer(model)

    ours = newcomer(build)
    (trained,) = ours.optimizer.param_groups[0]["params"]
    assert trained is ours.module[0].weight is ours.module[1].weight


def divides(mesh):
    model, optimizer = moved(mesh)
    model.set_gradient_divide_factor(1)
    return model, optimizer


def two_dimensions(_):
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
    return with_optimizer(fully_shard(nn.Linear(3, 3), mesh=mesh))


def by_columns(mesh):
    layer = nn.Linear(3, 3, bias=False)
    return with_optimizer(fully_shard(layer, mesh=mesh, shard_placement_fn=lambda _: Shard(1)))


def tensor_parallel(mesh):
    """Its weight is split by rows too."""
    layer = parallelize_module(nn.Linear(3, 3), mesh, ColwiseParallel(), src_data_rank=None)
    return with_optimizer(layer)


def offloaded(mesh):
    policy = CPUOffloadPolicy(pin_memory=False)
    return with_optimizer(fully_shard(nn.Linear(3, 3), mesh=mesh, offload_policy=policy))


def communicates(mesh):
    model, optimizer = moved(mesh)
    model.weight.full_tensor()
    return model, optimizer


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (two_dimensions, "--resize restart"),
        (tensor_parallel, "split by other means.*--resize restart"),
        (offloaded, "offloaded.*--resize restart"),
        (by_columns, "not sharded by rows.*--resize restart"),
        (lambda _: with_optimizer(nn.Linear(1, 1)), "whole on each worker.*--resize restart"),
        (lambda mesh: moved(mesh)[0], "must return the model and its optimizer"),
        (on_meta, "leaves weight on the meta device"),
        (communicates, "may not communicate"),
        (divides, "job.weigh"),
    ],
)
def test_what_cannot_be_resized_is_refused_at_once(build, complaint, newcomer):
    with pytest.raises((EbbtideError, TypeError), match=complaint):
        newcomer(build)


def test_a_build_that_works_only_once_is_refused_at_once(newcomer):
    layer = nn.Linear(3, 3)
    with pytest.raises(EbbtideError, match="must make a new model each time"):
        newcomer(lambda mesh: with_optimizer(fully_shard(layer, mesh=mesh)))


def test_a_model_cannot_be_used_before_its_workers_have_met(newcomer):
    with pytest.raises(EbbtideError, match="use it in or after the loop"):
        newcomer(moved).module(torch.ones(3))
    with pytest.raises(EbbtideError, match="use it in or after the loop"):
        newcomer(moved).module.weight.full_tensor()


def test_a_process_group_of_the_scripts_own_is_refused(newcomer):
    with closing(newcomer(moved)), pytest.raises(EbbtideError, match="--resize restart"):
        torch.distributed.new_group()


@pytest.mark.parametrize("is_tracked", [False, True])
def test_an_average_that_begins_with_the_models_own_shards_is_refused(is_tracked, tmp_path):
    def train(decay):
        job = ebbtide.torch.init(checkpoint_dir=tmp_path / str(decay))
        model, _ = job.sharded(moved)
        model(torch.ones(3))
        kept, saved = model.state_dict(), model.state_dict()
        if is_tracked and decay:
            job.track(kept=kept)
        for _ in job.batches(torch.ones(4, 3), global_batch=2, steps=20):
            now = model.state_dict()
            kept = {name: decay * kept[name] + now[name] for name in now} if decay else now
            saved = {"model": now, "step": job.step}
        return saved["step"]

    assert train(decay=0) == 19
    with pytest.raises(TypeError, match="kept began with the sharded model's own weights"):
        train(decay=0.9)


def test_a_long_wait_is_explained_once(newcomer, logged):
    model, group = newcomer(moved), Group.fixed(0, CPU, timedelta(seconds=60))
    model.attach(group)
    watchdog = Watchdog(None, SimpleNamespace(group=group), frozen_after=30, timeout=1800)
    for waited, times_said in [(1, 0), (70, 1), (80, 1)]:
        group.waiting_since = time.monotonic() - waited
        watchdog._abort_after(1800)
        assert logged().count("if job.is_main") == times_said


def test_a_sharded_model_stands_alone():
    job = ebbtide.torch.init()
    _, optimizer = job.sharded(moved)
    with pytest.raises(EbbtideError, match="only one"):
        job.ddp(nn.Linear(1, 1))
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(EbbtideError, match="outside the sharded model"):
        next(job.batches(range(4), global_batch=2))


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"micro": 2, "weighs": 0}, 1e-12),
        ({"micro": 0, "weighs": 1}, 1e-12),
        ({"micro": 0, "weighs": 0}, 1e-12),
        ({"bf16": 1}, 0.01),
    ],
)
def test_three_workers_under_torchrun_end_as_plain_pytorch_does(options, tolerance):
    options = {"steps": 8, **options}
    Path("hurry").touch()
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=3", sharded.__file__, *(f"{k}={v}" for k, v in options.items())]
    variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"OWN_FOLDER": "checkpoints"}
    subprocess.run(
        [sys.executable, *launcher, *script], env=os.environ | variables, check=True, timeout=900
    )
    result, expected = torch.load("result.pt"), sharded.train(None, **options)
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance, check_dtype=False)
