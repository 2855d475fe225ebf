"""Trains on scikit-learn's handwritten digits with Lightning, restarting at each resize.

ebbtide submit --gpus 1..4 --resize restart -- python examples/digits_lightning.py
"""

import argparse
import time

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ebbtide.lightning import EbbtideCallback, EbbtideStrategy

TRAINING_SAMPLES = 1500

parser = argparse.ArgumentParser(description="Trains on handwritten digits with Lightning.")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--step-delay", type=float, default=0, help="seconds, to watch it resize")
options = parser.parse_args()

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        time.sleep(options.step_delay)
        x, y = batch
        return nn.functional.cross_entropy(self.layers(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def train_dataloader(self) -> DataLoader[tuple[torch.Tensor, ...]]:
        dataset = TensorDataset(images[:TRAINING_SAMPLES], labels[:TRAINING_SAMPLES])
        return DataLoader(dataset, batch_size=60, shuffle=True)


seed_everything(0)
model = Classifier()
trainer = Trainer(
    strategy=EbbtideStrategy(),
    callbacks=[EbbtideCallback(global_batch=60)],
    max_steps=options.steps,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model)

if trainer.is_global_zero:
    guesses = model.layers.cpu()(images[TRAINING_SAMPLES:]).argmax(dim=1)
    accuracy = (guesses == labels[TRAINING_SAMPLES:]).float().mean()
    print(f"finished {trainer.global_step} steps with accuracy {accuracy:.3f}")
