"""A training script that uses every feature at once, and misbehaves when a test tells it to.

A test steers it with `Remote`, through files in the folder that is its one argument.
"""

import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import ebbtide.torch

SAMPLES = 211
EPOCHS = 200
SLOW_STEP_S = 0.25
# After this step it dawdles ten times as much.
SLOWER_FROM = 700


class Journal:
    """Changes before `backward`, so a step that fails has already touched it."""

    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def collate(samples):
    x, y = zip(*samples, strict=True)
    return {"x": torch.stack(x), "y": torch.stack(y)}


def train(
    job,
    obey=lambda job: None,
    epochs=EPOCHS,
    samples=SAMPLES,
    width=16,
    break_at=None,
    ddp=None,
    **loader_options,
):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(samples, 12, generator=generator)
    y = (x @ torch.randn(12, 3, generator=generator)).sin()
    # Only rank 0's first weights may count.
    torch.manual_seed(job.rank)
    layers = nn.Sequential(nn.Linear(12, width), nn.Tanh(), nn.Linear(width, 3))
    # With a buffer, DDP's forward pass has a collective of its own that can fail.
    layers.register_buffer("unused", torch.ones(1))
    model = job.ddp(layers, **(ddp or {}))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.004, momentum=0.9)
    # It decays fast enough that an early mistake is not trained away.
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.997)
    scaler = torch.amp.GradScaler(job.device.type, init_scale=2.0, growth_interval=100)
    journal = Journal()
    job.track(optimizer, scheduler, scaler, journal=journal)

    def scale_learning_rate(old, new):
        optimizer.param_groups[0]["lr"] *= new / old

    for batch in job.batches(
        list(zip(x, y, strict=True)),
        # 211 = 6 * 35 + 1, so most ranks have nothing to do in the last step of the first epochs.
        global_batch={0: 35, 12: 41},
        epochs=epochs,
        on_batch_change=scale_learning_rate,
        collate_fn=collate,
        **loader_options,
    ):
        journal.steps += 1
        optimizer.zero_grad()
        for part in job.micro_batches(batch, 8):
            loss = nn.functional.mse_loss(model(part["x"]), part["y"].to(job.device))
            obey(job)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if job.step == 120:
            job.set_batch(47)
        job.mean(loss)
        if job.step == break_at:
            break
    return {
        "weights": {name: value.cpu() for name, value in model.module.state_dict().items()},
        "steps": (job.step, journal.steps, scheduler.last_epoch),
        "scale": scaler.get_scale(),
    }


class Orders:
    def __init__(self, folder):
        self.folder = folder
        self.last_step = None

    def __call__(self, job):
        if (job.step, job.world_size) == self.last_step:
            return
        self.last_step = job.step, job.world_size
        if job.rank == 0:
            with (self.folder / "steps").open("a") as steps:
                print(job.step, job.world_size, file=steps)
        if not (self.folder / "hurry").exists():
            time.sleep(SLOW_STEP_S if job.step < SLOWER_FROM else 10 * SLOW_STEP_S)
        order = self.folder / f"rank-{job.rank}"
        if order.exists():
            name, *arguments = order.read_text().split()
            order.unlink()
            getattr(self, name)(job, *map(int, arguments))

    def die(self, job):
        os.kill(os.getpid(), signal.SIGKILL)

    def freeze(self, job):
        os.kill(os.getpid(), signal.SIGSTOP)

    def hang(self, job):
        time.sleep(3600)

    def stop(self, job):
        os.killpg(0, signal.SIGTERM)

    def fail(self, job):
        raise ZeroDivisionError("as ordered")

    def drift(self, job):
        job._tracked.parameters()[0].data += 1

    def set_batch(self, job, size):
        job.set_batch(size)

    def request(self, job, least, most):
        job.request_resize(least, most)


class Remote:
    """The test's end. The script dawdles until `hurry`, so that it cannot finish too early."""

    def __init__(self, folder, **settings):
        self.folder = folder
        folder.mkdir()
        self.command = [sys.executable, __file__, str(folder)]
        self.configure(**settings)

    def configure(self, **settings):
        (self.folder / "settings").write_text(json.dumps(settings))

    def order(self, rank, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").rename(self.folder / f"rank-{rank}")

    def hurry(self):
        (self.folder / "hurry").touch()

    def steps(self):
        """Each step that rank 0 has begun, with the size."""
        path = self.folder / "steps"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def steps_repeated(self):
        steps = [step for step, _ in self.steps()]
        return len(steps) - len(set(steps))

    def ranks_after_the_loop(self):
        return sorted(map(int, (self.folder / "after-the-loop").read_text().split()))

    def assert_result_is_that_of_one_undisturbed_worker(self):
        result, expected = torch.load(self.folder / "result.pt"), _undisturbed()
        weights, expected_weights = result["weights"], expected["weights"]
        print(
            "largest error:", max((weights[k] - expected_weights[k]).abs().max() for k in weights)
        )
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


@functools.cache
def _undisturbed():
    return train(ebbtide.torch.init())


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    settings = json.loads((folder / "settings").read_text())
    settings |= settings.pop("on_rank", {}).get(os.environ.get("RANK"), {})
    job = ebbtide.torch.init(**settings.pop("init", {}))
    result = train(job, Orders(folder), **settings)
    with (folder / "after-the-loop").open("a") as witnesses:
        print(job.rank, file=witnesses)
    if job.is_main:
        torch.save(result, folder / "result.pt")
