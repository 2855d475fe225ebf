"""Trainings with Lightning and the Trainer that stop themselves. `frameworks.py NAME`.

Each returns what it ends with, and notes the samples that it trains on in the file `trained`.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

SAMPLES = 46
X = torch.arange(SAMPLES, dtype=torch.float64)[:, None]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def note(x, step, stop_at):
    with Path("trained").open("a") as file:
        file.write(json.dumps([step, x.flatten().int().tolist()]) + "\n")
    if step in stop_at:
        os.kill(os.getpid(), signal.SIGTERM)


def note_rate(optimizer):
    with Path("rates").open("a") as file:
        print(optimizer.param_groups[0]["lr"], file=file)


def lightning(
    stop_at=(), data="indexed", batch=4, rate=0.1, global_batch=None, cosine=False, **options
):
    from lightning.pytorch import LightningModule, Trainer, seed_everything

    from ebbtide.lightning import EbbtideCallback, EbbtideStrategy

    class Model(LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters("rate")
            self.layer = torch.nn.Linear(1, 1).double()
            self.register_buffer("validations", torch.zeros(()))

        def training_step(self, x):
            note(x, self.global_step, stop_at)
            note_rate(self.trainer.optimizers[0])
            return (self.layer(x / SAMPLES) - x.sin()).square().mean()

        def validation_step(self, _):
            self.validations += 1
            self.log("score", 1.0)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
            if cosine:
                steps = self.trainer.max_steps
                scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "score", "strict": False}]

    seed_everything(0, verbose=False)
    loaders = {
        "indexed": DataLoader(X, batch, shuffle=True),
        "stream": DataLoader(Stream(X), batch),
        "weighted": DataLoader(X, batch, sampler=WeightedRandomSampler(X[:, 0], SAMPLES)),
        "several": [DataLoader(X, batch), DataLoader(X, batch)],
    }
    model = Model(rate)
    trainer = Trainer(
        strategy=EbbtideStrategy(),
        callbacks=[EbbtideCallback("checkpoints", global_batch=global_batch)],
        **{
            "max_epochs": 3,
            "logger": False,
            "enable_checkpointing": False,
            "devices": 1,
            **options,
        },
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(model, loaders[data], DataLoader(X[:1]))
    logged_steps = trainer.fit_loop.epoch_loop._batches_that_stepped
    return model.state_dict(), trainer.global_step, logged_steps


def trainer(stop_at=(), data="indexed", batch=4, rate=0.1, global_batch=None, **options):
    from transformers import Trainer, TrainingArguments, set_seed

    from ebbtide.transformers import EbbtideCallback

    class Model(torch.nn.Linear):
        def forward(self, x):
            note(x, trainer.state.global_step, stop_at)
            note_rate(trainer.optimizer)
            return {"loss": (super().forward(x / SAMPLES) - x.sin()).square().mean()}

    class TokenModel(torch.nn.Linear):
        def forward(self, x, labels, num_items_in_batch=None, **_):
            note(x, trainer.state.global_step, stop_at)
            errors = (super().forward(x / SAMPLES) - labels).square() * (labels >= 0)
            return {"loss": errors.sum() / num_items_in_batch}

    callback = EbbtideCallback(global_batch=global_batch)
    set_seed(0)
    samples = [{"x": x} for x in X]
    if data == "tokens":
        samples = [{"x": x, "labels": torch.where(torch.arange(4) <= x % 4, 1, -100)} for x in X]
    arguments = TrainingArguments(
        "checkpoints",
        per_device_train_batch_size=batch,
        learning_rate=rate,
        **{"num_train_epochs": 3, "save_strategy": "no", **options},
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    model = (TokenModel if data == "tokens" else Model)(1, 1).double()
    dataset = Stream(samples) if data == "stream" else samples
    trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=[callback])
    trainer.train()
    return model.state_dict(), trainer.state.global_step


if __name__ == "__main__":
    # In a file, since another command line would be another training.
    result = globals()[sys.argv[1]](**json.loads(Path("options").read_text()))
    if os.environ["RANK"] == "0":
        torch.save(result, "result.pt")
