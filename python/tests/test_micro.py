"""Any usual batch is cut or refused, and a mean over tokens does not depend on the cut."""

import copy
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn

import ebbtide.torch
from ebbtide import EbbtideError
from ebbtide.torch._micro import split

X = torch.arange(4)
Pair = namedtuple("Pair", "x names")


@dataclass(frozen=True, slots=True)
class Fields:
    x: torch.Tensor
    task: str = "sum"


def parts(batch, samples=4, size=3, by_default=False):
    return [part for part, _ in split(batch, samples, size, by_default=by_default)]


@pytest.mark.parametrize(
    ("batch", "column"),
    [
        (Fields(X), lambda part: part.x),
        (SimpleNamespace(inner=Fields(X)), lambda part: part.inner.x),
        (UserDict(x=X, task=None), lambda part: part.data["x"]),
        (MappingProxyType({"x": X.numpy()}), lambda part: part["x"]),
        ([X, Pair(X, [0, 1, 2, 3])], lambda part: part[1].names),
        ((X, [torch.zeros(n) for n in (0, 1, 2, 3)]), lambda part: map(len, part[1])),
        ((X, [torch.zeros(n) for n in (4, 5, 6, 7)]), lambda part: (len(t) - 4 for t in part[1])),
        ([Fields(torch.tensor(n)) for n in range(4)], lambda part: (each.x for each in part)),
    ],
)
def test_a_batch_is_cut_and_keeps_its_shape(batch, column):
    assert [list(map(int, column(part))) for part in parts(batch)] == [[0, 1, 2], [3]]


def test_as_many_columns_as_samples_are_never_taken_for_samples():
    batch = [torch.zeros(2), torch.ones(2)]
    assert parts(batch, 2, 1, by_default=True) == [[0, 1], [0, 1]]
    (whole,) = parts(batch, 2, 1)
    assert whole is batch


@pytest.mark.parametrize(
    ("batch", "complaint"),
    [
        (torch.zeros(5, 4), "put the samples first"),
        (nn.utils.rnn.pack_sequence([torch.ones(1)] * 4), "cannot cut a PackedSequence"),
        ([X, object()], "cannot cut a object"),
        ({"task": "sum"}, "finds nothing in this dict"),
    ],
)
def test_what_cannot_be_cut_is_refused_even_while_it_would_fit(batch, complaint):
    with pytest.raises(ValueError, match=complaint):
        parts(batch, size=4)


TOKENS = torch.linspace(-1, 1, 50, dtype=torch.float64).reshape(10, 5, 1)
MASKS = torch.arange(5) < torch.tensor([0, 0, 3, 5, 0, 0, 1, 2, 0, 0])[:, None]


def loss_of(model, tokens, mask):
    return (model(tokens).square()[..., 0] * mask).sum() / mask.sum()


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}])
def test_weighed_micro_batches_add_up_to_the_mean_over_tokens_even_over_steps(options):
    job = ebbtide.torch.init()
    model = job.ddp(nn.Linear(1, 1).double(), **options)
    plain = copy.deepcopy(model.module)
    for batch in job.batches(
        list(zip(TOKENS, MASKS, strict=True)), global_batch=10, steps=2, shuffle=False
    ):
        loss_of(plain, *batch).backward()
        for tokens, mask in job.micro_batches(batch, 2):
            job.weigh(mask.sum())
            loss_of(model, tokens, mask).backward()
        torch.testing.assert_close(model.module.weight.grad, plain.weight.grad, rtol=0, atol=1e-15)


def test_a_second_loop_over_micro_batches_leaves_the_first_models_gradients_alone():
    job = ebbtide.torch.init()
    models = [job.ddp(nn.Linear(1, 1).double()) for _ in range(2)]
    for batch in job.batches(TOKENS, global_batch=10):
        for model in models:
            for tokens in job.micro_batches(batch, 3):
                model(tokens).mean().backward()
    assert [model.module.bias.grad.item() for model in models] == pytest.approx([1, 1])


@pytest.mark.parametrize("when", ["before the loop", "in the first", "in the last", "too late"])
def test_weigh_in_the_wrong_place_is_refused(when):
    job = ebbtide.torch.init()
    model = job.ddp(nn.Linear(1, 1).double())

    def train():
        for batch in job.batches(TOKENS, global_batch=10):
            if when == "before the loop":
                job.weigh(5)
            for number, tokens in enumerate(job.micro_batches(batch, 5)):
                if when == ["in the first", "in the last"][number]:
                    job.weigh(5)
                model(tokens).mean().backward()
                if when == "too late":
                    job.weigh(5)

    with pytest.raises(EbbtideError, match=r"job\.weigh"):
        train()
