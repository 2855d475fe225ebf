"""What a script keeps from step to step lasts through a pause, whether or not it was tracked."""

import copy
import math
import random
from collections import deque
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler, swa_utils

import ebbtide.torch
from ebbtide import EbbtideError
from ebbtide.torch._undo import Undo

DATA = torch.linspace(-1, 1, 48).reshape(24, 2)


def set_up(job, *loose):
    torch.manual_seed(0)
    model = job.ddp(nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.2), nn.Linear(3, 1)))
    optimizer = SGD([*model.parameters(), *loose], lr=0.1, momentum=0.9)
    job.track(optimizer)
    return model, optimizer


def steps(job, pause):
    for x in job.batches(DATA, global_batch=8, steps=12):
        pause()
        yield x


def descend(optimizer, output):
    optimizer.zero_grad()
    loss = (output - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def averages(job, pause):
    model, optimizer = set_up(job)
    average = swa_utils.AveragedModel(model.module)
    shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
    holder = SimpleNamespace(copy=copy.deepcopy(model))
    centre = torch.zeros(2)
    for x in steps(job, pause):
        descend(optimizer, model(x))
        average.update_parameters(model.module)
        centre = 0.9 * centre + x.mean(0)
        for (name, p), kept in zip(model.named_parameters(), holder.copy.parameters(), strict=True):
            shadow[name] = 0.5 * shadow[name] + 0.5 * p.detach()
            kept.data.lerp_(p.data, 0.1)
    return average.state_dict(), shadow, holder.copy.state_dict(), centre


def loose_parameters(job, pause):
    temperature, apart = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    model, optimizer = set_up(job, temperature)
    own = Adam([apart], lr=0.1)
    for x in steps(job, pause):
        descend(optimizer, temperature * model(x))
        descend(own, 3 * apart)
    return temperature, apart


def schedulers_and_a_scaler(job, pause):
    model, optimizer = set_up(job)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=7)
    decay = [lr_scheduler.StepLR(optimizer, 5)]
    scaler = torch.amp.GradScaler("cpu", growth_interval=7)
    for x in steps(job, pause):
        optimizer.zero_grad()
        scaler.scale(model(x).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        plateau.step(1.0)
        decay[0].step()
    return model.state_dict(), optimizer.param_groups[0]["lr"], scaler.get_scale()


def unfreezing(job, pause):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.Dropout(), nn.Linear(3, 1))
    model = job.ddp(net)
    optimizer = Adam(net[2].parameters(), lr=0.1)
    job.track(optimizer)
    for x in steps(job, pause):
        if job.step == 2:
            optimizer.add_param_group({"params": net[0].requires_grad_().parameters(), "lr": 0.01})
            net[2].bias.requires_grad_(False)
            net[1].eval()
        descend(optimizer, model(x))
    return model.state_dict()


def freezing_with_zeroed_gradients(job, pause):
    model, optimizer = set_up(job)
    for x in steps(job, pause):
        model.module[0].requires_grad_(job.step < 2)
        optimizer.zero_grad(set_to_none=False)
        model(x).square().mean().backward()
        optimizer.step()
    return model.state_dict()


class EarlyStopping:
    def __init__(self):
        self.best = None
        self.waited = 0


def best_so_far(job, pause):
    model, optimizer = set_up(job)
    lowest, best_weights, stopping, global_step = math.inf, None, EarlyStopping(), 0
    for x in steps(job, pause):
        descend(optimizer, model(x))
        global_step += 1
        stopping.waited += 1
        if (score := abs(job.step - 2)) < lowest:
            lowest, best_weights = score, copy.deepcopy(model.state_dict())
            stopping.best, stopping.waited = score, 0
    return lowest, best_weights, vars(stopping), global_step


class Meter:
    def __init__(self):
        self.n = 0

    def update(self):
        self.n += 1


def counters_of_any_name(job, pause):
    model, optimizer = set_up(job)
    k, tau, meter, counts, size_seen, calls = 0, 1.0, Meter(), {"a": 0, "b": 0}, 0, 0

    def call():
        nonlocal calls
        calls = calls + 1

    for x in steps(job, pause):
        # This one belongs to the process, which must set itself up again.
        if size_seen != job.world_size:
            size_seen = job.world_size
            scale = 1 / size_seen
        k += 1
        tau = max(0.9 * tau, 0.1) if k % 3 else tau
        counts["a"] += len(x)
        counts["b"] = counts["b"] - 1
        meter.update()
        call()
        descend(optimizer, scale * tau * model(x))
    return model.state_dict(), k, tau, meter.n, counts, calls


def best_copy(job, pause):
    model, optimizer = set_up(job)
    best_model, best_path, bad_epochs, max_acc = None, None, 0, 0
    for x in steps(job, pause):
        descend(optimizer, model(x))
        bad_epochs, max_acc = bad_epochs + 1, max(max_acc, 1 / (1 + job.step))
        if job.step <= 2:
            best_model, best_path = copy.deepcopy(model.module).eval(), Path(str(job.step))
    return best_model.state_dict(), best_model.training, int(best_path.name), bad_epochs, max_acc


def tracked_variables(job, pause):
    model, optimizer = set_up(job)
    tokens, history, recent, totals = 0, [], deque(maxlen=9), SimpleNamespace(loss=0.0)
    job.track(history, totals, tokens=tokens, recent=recent)
    alias = history
    for x in steps(job, pause):
        loss = descend(optimizer, model(x))
        tokens += x.numel()
        totals.loss += loss
        alias.append(loss)
        recent.append(loss)
    return tokens, history, list(recent), totals.loss


def names_that_begin_with_one_object(job, pause):
    model, optimizer = set_up(job)
    best_train = best_test = SimpleNamespace(loss=9.0)
    previous = current = torch.zeros(2)
    sums = [torch.zeros(2)] * 3
    moving = origin = np.ones(2)
    job.track(moving=moving)
    holder = SimpleNamespace(shared=(shared := torch.zeros(2)))
    title = best_path = ""
    stopped = improved = False
    for x in steps(job, pause):
        descend(optimizer, model(x))
        if job.step == 1:
            best_train, best_path, improved = SimpleNamespace(loss=1.0), "one", True
        if job.step == 6:
            best_test = SimpleNamespace(loss=2.0)
        previous, current = current, 0.5 * (previous + current) + x[0]
        sums[job.step % 2] = sums[job.step % 2] + x[1]
        moving = moving + origin
        shared += x[2]
    assert (shared is holder.shared, title, stopped) == (True, "", False)
    return best_train.loss, best_test.loss, current, sums, moving, shared, len(best_path), improved


def names_that_move_on_together(job, pause):
    set_up(job)
    counts, total = {"seen": 0}, torch.zeros(2)
    job.track(counts=counts)
    logger, sums, ends = SimpleNamespace(counts=counts, total=total), {"x": total}, []
    job.track(ends)
    for x in steps(job, pause):
        if job.step % 3 == 0:
            counts = logger.counts = {"seen": 0}
            total = logger.total = sums["x"] = torch.zeros(2)
        logger.counts["seen"] += len(x)
        total += x[0]
        ends.append([counts["seen"], logger.total.sum().item(), sums["x"].sum().item()])
    return ends


def best_weights_that_begin_as_the_models_own(job, pause):
    model, optimizer = set_up(job)
    best_weights, best_uncopied = model.state_dict(), model.state_dict()
    for x in steps(job, pause):
        descend(optimizer, model(x))
        if job.step < 3:
            best_weights, best_uncopied = copy.deepcopy(model.state_dict()), model.state_dict()
    return model.state_dict(), best_weights, best_uncopied


def weights_that_begin_as_the_models_or_as_none(job, pause):
    model, optimizer = set_up(job)
    best_model, kept = model.module, model
    teacher = target = copy.deepcopy(model.module)
    mean, means = model.module.state_dict(), [p.detach() for p in model.parameters()]
    ema, stopping = None, SimpleNamespace(best=None, weights=None, log=print)
    for x in steps(job, pause):
        descend(optimizer, model(x))
        now = model.module.state_dict()
        for name in list(now)[:2]:
            mean[name] = 0.5 * (mean[name] + now[name])
        means = [0.5 * (old + new) for old, new in zip(means, now.values(), strict=True)]
        ema = {name: 0.5 * (ema or now)[name] + 0.5 * now[name] for name in now}
        if job.step == 2:
            best_model, target = copy.deepcopy(model.module), copy.deepcopy(model.module)
            kept, stopping.weights = copy.deepcopy(model), copy.deepcopy(now)
    modules = [each.state_dict() for each in (model, best_model, kept, teacher, target)]
    return modules, mean, means, ema, stopping.weights


def best_weights_of_a_model_that_moves_to_other_memory(job, pause):
    model, optimizer = set_up(job)
    best_weights = model.state_dict()
    for x in steps(job, pause):
        descend(optimizer, model(x))
        for parameter in model.parameters():
            parameter.data = parameter.data.clamp(-1, 1)
        if job.step == 1:
            best_weights = copy.deepcopy(model.state_dict())
    return model.state_dict(), best_weights


def copies_of_one_of_two_models(job, pause):
    set_up(job)
    generator = job.ddp(nn.Sequential(nn.Linear(5, 2)))
    generator_ema = loss_ema = None
    trainer = SimpleNamespace(best=math.inf, probe=None)
    for _ in steps(job, pause):
        loss_ema = job.step if loss_ema is None else 0.5 * (loss_ema + job.step)
        trainer.probe = nn.Sequential(nn.Linear(7, 7))
        if job.step == 1:
            generator_ema = copy.deepcopy(generator.module)
    return generator_ema.state_dict(), loss_ema


def holders_that_are_built_anew(job, pause):
    model, _ = set_up(job)
    h, c, mask = torch.zeros(2), torch.zeros(2), torch.ones(2)
    state, extras, model.module.mask = (h, c), {"h": h, "name": "lstm"}, mask
    for x in steps(job, pause):
        h, c = 0.9 * state[0] + x[0] * model.module.mask, state[1] + extras["h"]
        state, extras = (h, c), {"h": h, "name": "lstm"}
        if job.step == 2:
            mask = model.module.mask = torch.tensor([1.0, 0.0])
    return h, c


def a_name_that_moves_between_objects(job, pause):
    set_up(job)
    early, late = torch.zeros(2), torch.zeros(2)
    current = scratch = early
    for _ in steps(job, pause):
        current = late if job.step == 2 else current
        current += 1
        scratch = torch.distributions.Normal(current, 1.0)
    return early, late, scratch.mean


def named_tuples_within(job, pause):
    set_up(job)
    best, history = {"test": None}, []
    job.track(history)
    for _ in steps(job, pause):
        history.append(Row(job.step))
        if job.step == 1:
            best = {"test": Row(loss=0.5), Row(1): {Row(2)}}
    assert {type(row) for row in history} == {Row}
    return best["test"].loss, [row.loss for row in history], best[Row(1)] == {Row(2)}


def generators(job, pause):
    own = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)
    older = np.random.RandomState(1)
    set_up(job)
    job.track(older)
    for _ in steps(job, pause):
        last = [torch.rand(1, generator=own[0]), own[1].random(), own[2].random(), older.rand()]
    return last


@pytest.mark.parametrize(
    "habit",
    [
        averages,
        loose_parameters,
        schedulers_and_a_scaler,
        unfreezing,
        freezing_with_zeroed_gradients,
        best_so_far,
        counters_of_any_name,
        best_copy,
        tracked_variables,
        names_that_begin_with_one_object,
        names_that_move_on_together,
        best_weights_that_begin_as_the_models_own,
        weights_that_begin_as_the_models_or_as_none,
        best_weights_of_a_model_that_moves_to_other_memory,
        copies_of_one_of_two_models,
        holders_that_are_built_anew,
        a_name_that_moves_between_objects,
        named_tuples_within,
        generators,
    ],
)
def test_a_paused_script_ends_as_an_unpaused_one(habit, pausing):
    expected = habit(ebbtide.torch.init(), lambda: None)
    torch.testing.assert_close(pausing(habit, at=[4, 8]), expected, rtol=0, atol=0)


def test_a_frozen_teacher_and_the_data_stay_out_of_the_checkpoint(pausing, tmp_path):
    def train(job, pause):
        model, optimizer = set_up(job)
        teacher, validation = nn.Linear(2, 1 << 19).eval(), torch.ones(1 << 20)
        test, trainer = torch.zeros(1 << 20), SimpleNamespace(best=math.inf, cache=None)
        for split in (test, validation):
            split.sum()
        for x in steps(job, pause):
            trainer.cache = {"features": validation + 1}
            for split in (validation, test):
                split.sum()
            descend(optimizer, model(x) - teacher(x).detach().mean() * validation[0])

    pausing(train, at=[4])
    assert max(path.stat().st_size for path in tmp_path.glob("*.pt")) < 100_000


def test_an_object_with_two_names_is_saved_once(pausing, tmp_path):
    def train(job, pause):
        set_up(job)
        average = alias = torch.zeros(1 << 18)
        for _ in steps(job, pause):
            average += 1
        return alias

    assert pausing(train, at=[4]).unique().tolist() == [12]
    assert 1 < max(path.stat().st_size for path in tmp_path.glob("*.pt")) / (1 << 20) < 1.5


def test_a_step_is_taken_back_without_harm_to_what_a_name_has_moved_on_to():
    job = ebbtide.torch.init()
    set_up(job)
    validation, test = torch.zeros(2), torch.ones(2)
    split = validation
    for _ in job.batches(DATA, global_batch=8, steps=1):
        undo = Undo(job._loop.state.tracked)
        undo.begin_step(may_fail=True, gradients_pending=False)
        undo.fail_step()
        split = test
        assert undo.undo_step()
    assert (split is validation, test.tolist()) == (True, [1, 1])


def test_a_number_that_is_not_tracked_is_named_in_the_log(tmp_path, logged):
    job = ebbtide.torch.init(checkpoint_dir=tmp_path)
    set_up(job)
    seen, unchanged = 0, 5
    for x in job.batches(DATA, global_batch=8):
        seen = len(x) + unchanged
    assert seen
    assert logged().count("call job.track(seen=seen)") == 1


def test_weights_that_the_loop_puts_in_an_empty_variable_are_named(tmp_path, logged):
    job = ebbtide.torch.init(checkpoint_dir=tmp_path)
    model, _ = set_up(job)
    snapshot = loss = None
    for x in job.batches(DATA, global_batch=8):
        snapshot, loss = copy.deepcopy(model.state_dict()), {"sum": x.sum()}
    assert snapshot
    assert loss is not None
    assert logged().count("call job.track(snapshot=snapshot)") == 1


def test_what_cannot_be_carried_is_refused_in_the_first_steps(tmp_path):
    def keep_a_module():
        job = ebbtide.torch.init(checkpoint_dir=tmp_path)
        model, _ = set_up(job)
        best_model = None
        for _ in job.batches(DATA, global_batch=8):
            assert job.step == 0
            best_model = model.module[0]
        return best_model

    with pytest.raises(TypeError, match="best_model holds a Linear"):
        keep_a_module()

    def add_up_fractions():
        job = ebbtide.torch.init(checkpoint_dir=tmp_path / "other")
        set_up(job)
        share = 0
        for _ in job.batches(DATA, global_batch=8):
            assert job.step == 0
            share += Fraction(1, 3)

    with pytest.raises(TypeError, match="share holds a Fraction"):
        add_up_fractions()

    def track_elsewhere(job, count=0):
        job.track(count=count)

    job = ebbtide.torch.init()
    set_up(job)
    track_elsewhere(job)
    with pytest.raises(EbbtideError, match="count belongs to a function that has returned"):
        next(job.batches(DATA, global_batch=8))
    with pytest.raises(TypeError, match="under its own name"):
        ebbtide.torch.init().track(score=0.5)


@dataclass(frozen=True)
class Score:
    loss: float


@dataclass(slots=True)
class Slotted:
    loss: float


class Row(NamedTuple):
    loss: float


def keep_the_best(job, pause, kind, best):
    set_up(job)
    for _ in job.batches(DATA, global_batch=4):
        if best is None or abs(job.step - 1) < best.loss:
            best = kind(loss=abs(job.step - 1))
        pause()
    return best


@pytest.mark.parametrize("kind", [Score, Slotted, Row, SimpleNamespace])
def test_a_record_that_the_loop_replaces_keeps_its_class_and_its_values(kind, pausing):
    best = pausing(lambda job, pause: keep_the_best(job, pause, kind, kind(loss=9)), at=[3])
    assert (type(best), best.loss) == (kind, 0)


@pytest.mark.parametrize("kind", [Score, Slotted, Row])
def test_a_record_that_a_new_worker_could_not_rebuild_is_refused(kind, pausing):
    with pytest.raises(TypeError, match=f"best has come to hold a {kind.__name__}"):
        pausing(lambda job, pause: keep_the_best(job, pause, kind, None))


def test_a_count_in_a_dict_is_carried_without_a_warning(pausing, logged):
    def train(job, pause):
        set_up(job)
        counts = {"seen": 0}
        for batch in job.batches(DATA, global_batch=4):
            counts["seen"] += len(batch)
            pause()
        return counts

    assert pausing(train, at=[3]) == {"seen": 24}
    assert "counts=counts" not in logged()
