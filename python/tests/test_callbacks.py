"""The callbacks under plain `python`. tests/test_frameworks.py runs them on Slurm."""

import os
import signal
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.full

DATA = [{"x": torch.ones(2) * number} for number in range(8)]


def stop():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(autouse=True)
def a_checkpoint_at_every_step(monkeypatch):
    monkeypatch.setenv("EBBTIDE_CHECKPOINT_INTERVAL_S", "1e-9")
    monkeypatch.setenv("EBBTIDE_CHECKPOINTS_KEPT", "2")
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.filterwarnings("ignore")
def test_lightning_saves_when_stopped_and_takes_each_step_once(tmp_path):
    from lightning.pytorch import LightningModule, Trainer

    from ebbtide.lightning import EbbtideCallback, EbbtideStrategy

    steps = []

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            steps.append(self.global_step)
            if self.global_step == 4:
                stop()
            return self.layer(batch["x"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def train():
        callback = EbbtideCallback(tmp_path)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(
            strategy=EbbtideStrategy(), devices=1, callbacks=[callback], max_steps=10, **quiet
        )
        trainer.fit(
            Model(), torch.utils.data.DataLoader(DATA), ckpt_path=callback.last_checkpoint()
        )

    with pytest.raises(SystemExit, match="143"):
        train()
    assert sorted(path.stem[-5:] for path in tmp_path.iterdir()) == ["step4", "step5"]
    train()
    train()
    assert steps == list(range(10))


def test_the_trainer_resumes_only_from_a_whole_checkpoint_and_keeps_the_scripts_own(tmp_path):
    from transformers import Trainer, TrainingArguments

    from ebbtide.transformers import EbbtideCallback

    steps = []

    class Model(torch.nn.Linear):
        def forward(self, x):
            steps.append(len(steps))
            if len(steps) == 5:
                stop()
            return {"loss": super().forward(x).mean()}

    def train():
        callback = EbbtideCallback()
        arguments = TrainingArguments(tmp_path, max_steps=8, save_steps=2, use_cpu=True)
        trainer = Trainer(Model(2, 1), arguments, train_dataset=DATA, callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.last_checkpoint(tmp_path))

    with pytest.raises(SystemExit, match="143"):
        train()
    Path(tmp_path, "checkpoint-6").mkdir()
    train()
    assert len(steps) == 8
    kept = sorted(int(path.name[-1]) for path in tmp_path.glob("checkpoint-*"))
    assert kept == [2, 4, 5, 6, 7, 8]
