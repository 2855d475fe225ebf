import io
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch

from ebbtide.torch import _plain

STATE = {
    "weights": torch.nn.BatchNorm1d(2).state_dict(),
    "tensors": [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.empty(0, 4)],
    3: {(1, 2): Counter({30: 1}), None: {1, 2}},
    "odd": (float("inf"), 2**70, b"\x00\xff", "list", ["tensor", "float32", [1]]),
    "numpy": [np.float64(0.5), np.arange(3, dtype=np.uint32)],
    "default": defaultdict(list, a=[1]),
}


def through_the_network(state):
    outline, sent = _plain.encode(state)
    received, empty = _plain.decode(outline)
    for tensor, source in zip(empty, sent, strict=True):
        tensor.copy_(source)
    return received


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("carry", [through_the_network, through_a_file])
def test_state_keeps_its_values_and_types_without_pickle(carry):
    state = _plain.revive(carry(_plain.simplify(STATE, torch.clone)))
    torch.testing.assert_close(state["tensors"], STATE["tensors"])
    torch.testing.assert_close(state["weights"], STATE["weights"])
    assert type(state["weights"]) is OrderedDict
    assert state["weights"]._metadata == STATE["weights"]._metadata
    assert repr([state[3], state["odd"]]) == repr([STATE[3], STATE["odd"]])
    assert repr(state["numpy"]) == repr([0.5, np.arange(3, dtype=np.uint32)])
    assert state["default"] == {"a": [1]}


def test_a_value_that_needs_pickle_is_refused_by_its_path():
    with pytest.raises(TypeError, match=r"meter\['inner'\]\['f'\] holds a function"):
        _plain.simplify({"inner": {"f": lambda: 0}}, torch.clone, "meter")
