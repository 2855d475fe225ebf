"""A training that carries on from another follows its own schedule."""

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim import lr_scheduler as schedule

import ebbtide.torch
from ebbtide import MismatchError


def warmed_up(optimizer, steps):
    parts = schedule.LinearLR(optimizer, 0.1, 1, 3), schedule.CosineAnnealingLR(optimizer, steps)
    return [schedule.SequentialLR(optimizer, parts, [3])]


def two(optimizer, steps):
    return [schedule.ExponentialLR(optimizer, 0.9), schedule.StepLR(optimizer, steps // 4)]


def rates(make, length, steps, back_at=None, rate=0.1, is_tracked=True, **settings):
    job = ebbtide.torch.init(**settings)
    optimizer = SGD(job.ddp(nn.Linear(1, 1)).parameters(), lr=rate)
    schedulers = make(optimizer, length)
    job.track(optimizer, *(schedulers if is_tracked else ()))
    # A script's variables hold the parts of a schedule too.
    _parts = [part for each in schedulers for part in getattr(each, "_schedulers", ())]
    taken = []
    for _ in job.batches(torch.ones(4, 1), global_batch=4, steps=steps):
        taken.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, schedule.ReduceLROnPlateau))
        if job.step == back_at:
            # As a sharded job does that loses a worker before its first checkpoint.
            state = job._loop.state
            state._resume(state._find_origin())
            return optimizer.param_groups[0]["lr"]
    return taken


@pytest.mark.parametrize("done", [5, 8])
@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer, steps: [schedule.CosineAnnealingLR(optimizer, steps)],
        lambda optimizer, steps: [schedule.PolynomialLR(optimizer, steps)],
        lambda optimizer, steps: [schedule.OneCycleLR(optimizer, 0.5, steps)],
        lambda optimizer, steps: [schedule.ChainedScheduler(two(optimizer, steps))],
        lambda optimizer, steps: [schedule.LambdaLR(optimizer, lambda step: 1 - step / steps)],
        warmed_up,
        two,
    ],
)
def test_a_longer_schedule_gives_the_rates_that_it_would_have_given_anyway(make, done, tmp_path):
    rates(make, 8, done, checkpoint_dir=tmp_path / "first")
    later = rates(make, 16, 16, checkpoint_dir=tmp_path / "later", resume_from=tmp_path / "first")
    assert later == pytest.approx(rates(make, 16, 16)[done:])


def test_a_new_schedule_is_refused_where_a_plateau_has_had_a_part_in_the_rate(tmp_path):
    def make(optimizer, steps):
        return [
            schedule.StepLR(optimizer, steps),
            schedule.ReduceLROnPlateau(optimizer, patience=1),
        ]

    rates(make, 8, 5, checkpoint_dir=tmp_path / "first")
    settings = {"checkpoint_dir": tmp_path / "later", "resume_from": tmp_path / "first"}
    with pytest.raises(MismatchError, match="cannot be put on a new schedule"):
        rates(make, 16, 16, **settings)
    assert rates(make, 8, 16, **settings) == pytest.approx(rates(make, 8, 16)[5:])


def test_going_back_to_the_other_trainings_checkpoint_gives_the_same_rate_again(tmp_path):
    rates(two, 8, 5, checkpoint_dir=tmp_path / "first")
    settings = {"checkpoint_dir": tmp_path / "later", "resume_from": tmp_path / "first"}
    assert rates(two, 16, 16, back_at=9, **settings) == pytest.approx(rates(two, 16, 16)[5])


def test_a_warm_up_that_has_ended_does_not_undo_a_later_decay(tmp_path):
    def train(steps, **settings):
        job = ebbtide.torch.init(**settings)
        optimizer = SGD(job.ddp(nn.Linear(1, 1)).parameters(), lr=0.1)
        decay = schedule.StepLR(optimizer, 2)
        warm_up = schedule.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4))
        job.track(optimizer)
        for _ in job.batches(torch.ones(4, 1), global_batch=4, steps=steps):
            rate = optimizer.param_groups[0]["lr"]
            optimizer.step()
            (warm_up if job.step < 3 else decay).step()
        return rate

    train(6, checkpoint_dir=tmp_path / "first")
    later = train(7, checkpoint_dir=tmp_path / "later", resume_from=tmp_path / "first")
    assert later == pytest.approx(0.01)


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_a_checkpoint_that_records_no_settings_takes_a_new_schedule_or_names_its_rate(
    is_scheduled, tmp_path, logged
):
    def make(optimizer, steps):
        optimizer.param_groups[0]["lr"] = steps / 100
        return [schedule.CosineAnnealingLR(optimizer, steps)] if is_scheduled else []

    rates(make, 8, 8, checkpoint_dir=tmp_path / "first")
    state = torch.load(next(tmp_path.glob("first/*.pt")))
    del state["ebbtide"]["settings"]
    torch.save(state, tmp_path / "bare.pt")
    later = rates(make, 16, 16, checkpoint_dir=tmp_path / "later", resume_from=tmp_path / "bare.pt")
    assert later == pytest.approx(rates(make, 16, 16)[8:] if is_scheduled else [0.08] * 8)
    assert ("learning rate of 0.08 and not 0.16" in logged()) != is_scheduled


KINDS = {
    "none": lambda optimizer, steps: [],
    "plateau": lambda optimizer, steps: [schedule.ReduceLROnPlateau(optimizer, patience=4)],
    "linear": lambda optimizer, steps: [schedule.LambdaLR(optimizer, lambda it: 1 - it / steps)],
    "floored": lambda optimizer, steps: [schedule.CosineAnnealingLR(optimizer, 20, eta_min=0.01)],
    "cycle": lambda optimizer, steps: [schedule.OneCycleLR(optimizer, 0.5, steps)],
    "warmed": warmed_up,
}


@pytest.mark.parametrize("new", KINDS)
@pytest.mark.parametrize("old", KINDS)
def test_a_new_rate_and_any_kind_of_schedule_follow_any_other(old, new, tmp_path, logged):
    # A tracked scheduler that the checkpoint lacks is refused.
    rates(KINDS[old], 8, 8, is_tracked=False, checkpoint_dir=tmp_path / "first")
    settings = {"checkpoint_dir": tmp_path / "later", "resume_from": tmp_path / "first"}
    later = rates(KINDS[new], 16, 16, rate=0.03, is_tracked=False, **settings)
    whole = rates(KINDS[new], 16, 16, rate=0.03)
    # Neither says how far a schedule would have come, and a plateau has seen no loss yet.
    has_no_count = old in ("none", "plateau") and new not in ("none", "plateau")
    begins_now = has_no_count or (new == "plateau" and old != new)
    assert later == pytest.approx(whole[:8] if begins_now else whole[8:])
    assert ("its schedule begins now" in logged()) == has_no_count


def test_a_plateau_keeps_its_cuts_under_another_name_and_a_new_rate(tmp_path):
    def cut(name, rate, steps, **settings):
        job = ebbtide.torch.init(**settings)
        optimizer = SGD(job.ddp(nn.Linear(1, 1)).parameters(), lr=rate)
        cosine = schedule.CosineAnnealingLR(optimizer, 10_000, eta_min=1e-6)
        named = {name: schedule.ReduceLROnPlateau(optimizer, patience=2)}
        job.track(optimizer)
        for _ in job.batches(torch.ones(4, 1), global_batch=4, steps=steps):
            optimizer.step()
            cosine.step()
            named[name].step(1.0)
        return optimizer.param_groups[0]["lr"]

    cut("sched", 0.1, 5, checkpoint_dir=tmp_path / "first")
    settings = {"checkpoint_dir": tmp_path / "later", "resume_from": tmp_path / "first"}
    assert cut("scheduler", 0.2, 7, **settings) == pytest.approx(0.002, rel=1e-3)
