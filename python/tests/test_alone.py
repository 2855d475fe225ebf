"""`ebbtide.torch` under plain `python`: one worker and no manager."""

import copy
import os
import signal

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

import ebbtide.torch
import recipe
from ebbtide import EbbtideError, MismatchError
from ebbtide.torch._device import interface_of

DATA = TensorDataset(torch.linspace(-1, 1, 46).reshape(23, 2), torch.linspace(0, 1, 23)[:, None])


def set_up(**settings):
    job = ebbtide.torch.init(**settings)
    torch.manual_seed(0)
    model = job.ddp(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    job.track(optimizer)
    return job, model, optimizer


def stop_at(step):
    return lambda job: job.step == step and os.kill(os.getpid(), signal.SIGTERM)


def test_uneven_micro_batches_train_as_plain_pytorch_does_on_whole_ones():
    job, model, optimizer = set_up()
    plain = copy.deepcopy(model.module)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for x, y in DataLoader(DATA, 10):
        plain_optimizer.zero_grad()
        nn.functional.mse_loss(plain(x), y).backward()
        plain_optimizer.step()
    parts = []
    for batch in job.batches(DATA, global_batch=10, shuffle=False):
        optimizer.zero_grad()
        for x, y in job.micro_batches(batch, 4):
            parts.append(len(x))
            nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    assert parts == [4, 4, 2, 4, 4, 2, 3]
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict())


def test_a_stopped_script_resumes_exactly_from_a_checkpoint_that_torch_load_opens(tmp_path):
    expected = recipe.train(ebbtide.torch.init(), epochs=40)
    with pytest.raises(SystemExit) as stopped:
        recipe.train(ebbtide.torch.init(checkpoint_dir=tmp_path), stop_at(121), epochs=40)
    assert stopped.value.code == 128 + signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    (path,) = tmp_path.glob("*.pt")
    checkpoint = torch.load(path)
    assert checkpoint.keys() == {"model", "optimizer", "scheduler", "scaler", "journal", "ebbtide"}
    assert checkpoint["model"].keys() == expected["weights"].keys()

    steps = []
    resumed = ebbtide.torch.init(checkpoint_dir=tmp_path)
    result = recipe.train(resumed, lambda job: steps.append(job.step), epochs=40)
    assert steps[0] == checkpoint["ebbtide"]["step"] > 121
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_gradients_that_the_script_sums_over_several_steps_survive_a_stop(tmp_path):
    def train(obey, **settings):
        job, model, optimizer = set_up(**settings)
        for x, y in job.batches(DATA, global_batch=5):
            obey(job)
            with model.no_sync():
                nn.functional.mse_loss(model(x), y).backward()
            if job.step % 5 == 4:
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    with pytest.raises(SystemExit):
        train(stop_at(0), checkpoint_dir=tmp_path)
    torch.testing.assert_close(train(stop_at(-1), checkpoint_dir=tmp_path), train(stop_at(-1)))


def test_a_checkpoint_of_other_data_or_another_model_is_refused(tmp_path):
    with pytest.raises(SystemExit):
        recipe.train(ebbtide.torch.init(checkpoint_dir=tmp_path), stop_at(0))
    with pytest.raises(MismatchError, match="length was 211, not 100"):
        recipe.train(ebbtide.torch.init(checkpoint_dir=tmp_path), samples=100)
    job, _, _ = set_up(checkpoint_dir=tmp_path)
    with pytest.raises(MismatchError, match="what is tracked was"):
        next(job.batches(range(211), global_batch=4))


def test_the_loop_tells_where_it_is_and_calls_back_before_a_new_batch():
    job, _, _ = set_up()
    events = []
    for batch in job.batches(
        range(7), global_batch={0: 3, 1: 4}, epochs=2, on_batch_change=lambda *c: events.append(c)
    ):
        events.append((job.step, job.epoch, job.global_batch, len(batch), job.ends_epoch))
        if job.step == 3:
            job.set_batch(9)
    assert events == [
        (0, 0, 3, 3, False),
        (1, 0, 3, 3, False),
        (2, 0, 3, 1, True),
        (3, 4),
        (3, 1, 4, 4, False),
        (4, 9),
        (4, 1, 9, 3, True),
    ]
    assert (job.step, job.is_main, job.mean(2.5)) == (5, True, 2.5)


def test_a_model_can_be_copied_in_the_middle_of_training():
    job, model, optimizer = set_up()
    for x, y in job.batches(DATA, global_batch=12):
        best = copy.deepcopy(model)
        torch.testing.assert_close(best(x), model.module(x))
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        assert not torch.equal(best(x), model.module(x))


def test_mixed_precision_learns_and_skips_the_steps_that_overflow():
    job, model, optimizer = set_up()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    job.track(scaler)
    for x, y in job.batches(DATA, global_batch=23, epochs=120):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**20
    assert loss < 1e-4


@pytest.mark.parametrize(
    ("dataset", "options", "complaint"),
    [
        (3, {}, "a dataset or a stream, not a int"),
        (iter(DATA), {"sampler": [0]}, "takes no sampler"),
        (DATA, {"sampler": [0], "shuffle": True}, "leave out shuffle"),
        (DATA, {"batch_sampler": [[0]]}, "leave out global_batch"),
        (DATA, {"global_batch": None}, "needs global_batch"),
        (DataLoader(DATA), {}, "not a DataLoader"),
        ([], {}, "empty"),
        (DATA, {"global_batch": 0}, "at least one sample"),
        (DATA, {"global_batch": {1: 4}}, "must begin at epoch 0"),
        (DATA, {"global_batch": 24, "drop_last": True}, "would drop all 23"),
        (DATA, {"batch_size": 4}, "takes no batch_size"),
        (DATA, {"epochs": -1}, "negative"),
    ],
)
def test_batches_that_cannot_be_shared_out_are_refused(dataset, options, complaint):
    job, _, _ = set_up()
    with pytest.raises((TypeError, ValueError), match=complaint):
        job.batches(dataset, **{"global_batch": 4, **options})


def test_calls_out_of_order_say_where_they_belong():
    job = ebbtide.torch.init()
    with pytest.raises(EbbtideError, match=r"job\.ddp\(model\)` first"):
        job.batches(DATA, global_batch=4)
    with pytest.raises(EbbtideError, match="inside the loop"):
        job.set_batch(8)
    job, _, optimizer = set_up()
    list(job.batches(DATA, global_batch=4))
    with pytest.raises(EbbtideError, match="only once"):
        job.batches(DATA, global_batch=4)
    with pytest.raises(EbbtideError, match=r"before job\.batches"):
        job.track(optimizer)


def test_a_forgotten_optimizer_is_caught_at_its_first_step():
    job = ebbtide.torch.init()
    optimizer = torch.optim.Adam(job.ddp(nn.Linear(2, 1)).parameters())
    job.track(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    batches = job.batches(DATA, global_batch=4)
    next(batches)
    with pytest.raises(EbbtideError, match=r"Adam optimizer is not tracked"):
        optimizer.step()
    batches.close()


def test_a_scheduler_that_cannot_be_found_earns_a_warning():
    job, _, optimizer = set_up()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.warns(UserWarning, match="scheduler that is not tracked"):
        list(job.batches(DATA, global_batch=4))


def test_by_default_a_loop_is_one_shuffled_epoch():
    job, _, _ = set_up()
    samples = torch.cat(list(job.batches(range(50), global_batch=8))).tolist()
    assert samples != sorted(samples) == list(range(50))


def test_a_loop_by_steps_runs_on_through_the_epochs():
    job, _, _ = set_up()
    seen = [(job.epoch, len(x)) for x in job.batches(range(7), global_batch=4, steps=5)]
    assert seen == [(0, 4), (0, 3), (1, 4), (1, 3), (2, 4)]
    job, _, _ = set_up()
    assert len(list(job.batches(range(7), global_batch=4, steps=5, epochs=1))) == 2


def test_batch_norm_earns_a_warning():
    with pytest.warns(UserWarning, match="BatchNorm"):
        ebbtide.torch.init().ddp(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))


def test_sharded_models_and_optimizers_are_pointed_to_restart():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    job, model, _ = set_up()
    with pytest.raises(EbbtideError, match=r"sharded.*--resize restart"):
        job.ddp(fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,))))
    with pytest.raises(EbbtideError, match=r"sharded.*--resize restart"):
        job.track(ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))


def test_wrong_arguments_are_refused_at_once(monkeypatch):
    job, model, _ = set_up()
    with pytest.raises(TypeError, match="state_dict"):
        job.track(3)
    with pytest.raises(TypeError, match="takes no device_ids"):
        job.ddp(nn.Linear(1, 1), device_ids=[0])
    with pytest.raises(TypeError, match="bare model"):
        job.ddp(nn.parallel.DistributedDataParallel(model.module))
    with pytest.raises(ValueError, match="no range of sizes"):
        job.request_resize(3, 2)
    monkeypatch.setenv("EBBTIDE_STOP_SIGNAL", "HALT")
    with pytest.raises(EbbtideError, match="EBBTIDE_STOP_SIGNAL=HALT"):
        ebbtide.torch.init()


def test_an_address_leads_to_its_interface():
    assert interface_of("127.0.0.1") == "lo"
    assert interface_of("127.9.9.9") is None
