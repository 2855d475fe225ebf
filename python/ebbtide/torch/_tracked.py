"""The objects whose state makes up a job's training."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Container, Iterable
from itertools import count
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

from ebbtide.torch import _plain, _seeds, _values
from ebbtide.torch._latent import SecondName
from ebbtide.torch._restore import Restorer
from ebbtide.torch._script import Slot
from ebbtide.torch._values import Signature, Value, Weights, trained_by

# Where a checkpoint keeps what the script has not named.
RESERVED_NAME = "ebbtide"
_USUAL_NAMES = {
    nn.Module: "model",
    Optimizer: "optimizer",
    LRScheduler: "scheduler",
    torch.amp.GradScaler: "scaler",
}
# A smaller module is carried even if it never changes, since its weights may have been drawn.
_SMALL_BYTES = 4 << 20
# Before the name of an object that was found, so that it cannot be taken for a tracked one's.
_FOUND = "found "


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Tracked:
    """What the script has tracked, and what was found beside it.

    A found object, such as a frozen teacher or a tensor of data, is carried only once it changes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._objects: dict[str, Stateful] = {}
        self._found: dict[str, Stateful] = {}
        self._unchanged: dict[str, Signature] = {}
        # Places that are not carried, but began with a container that is, each with its id.
        self._bystanders: list[tuple[Slot, int]] = []
        # Small found objects as they began: an older checkpoint does not hold them.
        self.first_states: dict[str, Any] = {}
        # Of the found modules and generators, as the top of the script left them.
        self.origins: dict[str, int] = {}
        # Generators that each worker has seeded differently.
        self.own_generators: dict[str, _seeds.Generator] = {}
        self.models: list[nn.Module] = []
        # The model is sharded, so a lost worker sends the others back to a checkpoint.
        self.is_sharded = False
        # DTensors that share a parameter's shard, as those of a `state_dict` do, each with it.
        self.views: list[tuple[Any, Any]] = []

    def __contains__(self, thing: object) -> bool:
        return any(thing is tracked for tracked in self._objects.values())

    def add(self, thing: Stateful, name: str | None = None) -> None:
        if thing in self if name is None else self._objects.get(name) is thing:
            return
        if name == RESERVED_NAME or name in self._objects:
            raise ValueError(f"the name {name!r} is taken; track the object under another")
        name = name or self._name_for(thing)
        # Fail now, not at the first resize.
        state_of(name, thing)
        self._objects[name] = thing

    def add_found(self, path: str, thing: Stateful) -> None:
        name, state = _FOUND + path, state_of(path, thing)
        self._found[name] = thing
        signature = _values.signature(thing.state_dict(), thorough=True)
        if isinstance(thing, Weights | _seeds.Generator):
            self.origins[name] = zlib.crc32(signature.values.encode())
        is_small = _values.size_of(state) < _SMALL_BYTES
        is_always_carried = (
            isinstance(thing, LRScheduler | torch.amp.GradScaler | SecondName)
            or (is_small and isinstance(thing, Weights))
            or any(map(_plain.is_sharded, _plain.leaves(state)))
        )
        if not is_always_carried:
            self._unchanged[name] = signature
            if is_small and self.is_sharded:
                self.first_states[name] = _plain.simplify(state, torch.clone)

    def note_firsts(self, others: Iterable[Slot], models_memory: Container[int]) -> None:
        """Call it before the first step. `others` are the script's places that are not carried."""
        values = self.values().values()
        firsts = {each for value in values for each in value.note_firsts(models_memory)}
        held = ((slot, id(slot.get())) for slot in others if not _plain.is_dense(slot.get()))
        self._bystanders = [(slot, first) for slot, first in held if first in firsts]

    def values(self) -> dict[str, Value]:
        return {name: thing for name, thing in self.items() if isinstance(thing, Value)}

    def compare_origins(self, others: list[dict[str, int]]) -> None:
        """A module that workers began differently is made alike, and a generator is kept apart."""
        for name, origin in self.origins.items():
            if any(other.get(name, origin) != origin for other in others):
                self._unchanged.pop(name, None)
                if isinstance(thing := self._found.get(name), _seeds.Generator):
                    self.own_generators[name] = thing
                    del self._found[name]

    def items(self) -> list[tuple[str, Any]]:
        return [*self._objects.items(), *self._found.items()]

    def of_kind(self, kind: type) -> list[Any]:
        return [thing for thing in self._objects.values() if isinstance(thing, kind)]

    def variables(self) -> list[Slot]:
        return [value.slot for value in self.of_kind(Value)]

    def parameters(self) -> list[torch.Tensor]:
        """The modules' first, and then those that only an optimizer has."""
        return [*self._module_parameters(), *self.trained_outside(self.of_kind(nn.Module))]

    def trained_outside(self, modules: Iterable[nn.Module]) -> list[torch.Tensor]:
        inside = {id(p) for module in modules for p in module.parameters()}
        trained = (p for optimizer in self.of_kind(Optimizer) for p in trained_by(optimizer))
        return list({id(p): p for p in trained if id(p) not in inside}.values())

    def describe(self) -> dict[str, str]:
        """What must be alike on all workers, in words fit for an error message."""
        models = {
            f"the {name}": describe(thing)
            for name, thing in self._objects.items()
            if isinstance(thing, nn.Module)
        }
        return {"what is tracked": ", ".join(sorted(self._objects)), **models}

    def is_carried(self, name: str) -> bool:
        if name in self._unchanged:
            now = _values.signature(self._found[name].state_dict(), thorough=True)
            if now != self._unchanged[name]:
                del self._unchanged[name]
        return name not in self._unchanged

    def view(self) -> dict[str, Any]:
        """The state, sharing its tensors with the objects."""
        named = {name: state_of(name, thing) for name, thing in self._objects.items()}
        return named | {RESERVED_NAME: self._view_unnamed()}

    def load(self, state: dict[str, Any]) -> None:
        """A checkpoint of the first release holds only what is named."""
        unnamed = state[RESERVED_NAME]
        if "groups" in unnamed:
            self._load_layout(unnamed)
        entries = {name: state[name] for name in self._objects} | unnamed.get("found", {})
        self.load_some(entries, unnamed)

    def load_some(self, entries: dict[str, Any], notes: dict[str, Any]) -> None:
        """`notes` are those of the worker that the entries come from."""
        restorer = Restorer()
        for name, thing in self.items():
            if name in entries:
                state = _plain.revive(entries[name])
                if name in notes.get("on_device", ()):
                    state = tree_map_only(torch.Tensor, lambda t: t.to(self._device), state)
                if self.is_sharded and thing is self.models[0]:
                    # Its parameters have their shards already.
                    whole = {key: t for key, t in state.items() if not _plain.is_sharded(t)}
                    self.models[0].load_state_dict(
                        _plain.keep_metadata(state, type(state)(whole)), strict=False
                    )
                elif isinstance(thing, Value):
                    replaced = notes.get("replaced", {}).get(name, {})
                    thing.restore(state, restorer, replaced)
                else:
                    thing.load_state_dict(state)
                self._unchanged.pop(name, None)

    def notes(self) -> dict[str, Any]:
        """What the variables' states do not say about how another worker restores them."""
        pairs = {name: value.pairs() for name, value in self.values().items()}
        held = {first.id for own in pairs.values() for _, first, now in own if first.is_still(now)}
        held |= {first for slot, first in self._bystanders if id(slot.get()) == first}
        replaced = {
            name: {
                path: (id(now), first.is_in_use(held))
                for path, first, now in own
                if not first.is_still(now)
            }
            for name, own in pairs.items()
        }
        return {"on_device": self.on_device(), "replaced": replaced}

    def on_device(self) -> list[str]:
        """The variables whose tensors a new worker has no others to place by."""
        return [
            name
            for name, value in self.values().items()
            if any(getattr(leaf, "is_cuda", False) for leaf in _plain.leaves(value.state_dict()))
        ]

    def _view_unnamed(self) -> dict[str, Any]:
        modules, parameters = self.of_kind(nn.Module), self.parameters()
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        return {
            "found": {n: state_of(n, t) for n, t in self._found.items() if self.is_carried(n)},
            **self.notes(),
            "loose": [parameter.detach() for parameter in self.trained_outside(modules)],
            "frozen": [number for number, p in enumerate(parameters) if not p.requires_grad],
            "training": [layer.training for module in modules for layer in module.modules()],
            "groups": [
                [[numbers[id(p)] for p in group["params"]] for group in optimizer.param_groups]
                for optimizer in self.of_kind(Optimizer)
            ],
        }

    def _load_layout(self, unnamed: dict[str, Any]) -> None:
        """What a script changes as it unfreezes a model, and no `state_dict` holds."""
        modules, parameters = self.of_kind(nn.Module), self.parameters()
        loose = self.trained_outside(modules)
        if len(loose) != len(unnamed["loose"]):
            raise ValueError(
                f"its optimizers train {len(unnamed['loose'])} parameters outside the tracked "
                f"models, not {len(loose)}"
            )
        for parameter, value in zip(loose, unnamed["loose"], strict=True):
            parameter.data.copy_(value)
        frozen = set(unnamed["frozen"])
        for number, parameter in enumerate(parameters):
            parameter.requires_grad_(number not in frozen)
        layers = (layer for module in modules for layer in module.modules())
        for layer, training in zip(layers, unnamed["training"], strict=False):
            layer.training = training
        for optimizer, groups in zip(self.of_kind(Optimizer), unnamed["groups"], strict=False):
            for group in groups[len(optimizer.param_groups) :]:
                if max(group, default=0) < len(parameters):
                    optimizer.add_param_group({"params": [parameters[n] for n in group]})

    def _module_parameters(self) -> list[torch.Tensor]:
        return [p for module in self.of_kind(nn.Module) for p in module.parameters()]

    def _name_for(self, thing: Stateful) -> str:
        usual = (name for kind, name in _USUAL_NAMES.items() if isinstance(thing, kind))
        stem = next(usual, type(thing).__name__.lower())
        if isinstance(thing, Value) and isinstance(thing.slot.key, str):
            stem = thing.slot.key
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        return next(name for name in names if name not in self._objects and name != RESERVED_NAME)


def state_of(name: str, thing: Stateful) -> Any:
    """Raises `TypeError` if it is not plain data."""
    if isinstance(thing, nn.Module) and _plain.is_sharded(next(thing.parameters(), None)):
        state = thing.state_dict(keep_vars=True)
    else:
        state = thing.state_dict()
    return _plain.simplify(state, lambda tensor: tensor, shown(name))


def shown(name: str) -> str:
    return name.removeprefix(_FOUND)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def describe(module: nn.Module) -> str:
    layout = [(name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()]
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:8]
    values = sum(parameter.numel() for parameter in module.parameters())
    return f"{values} parameters in {len(layout)} tensors (layout {digest})"
