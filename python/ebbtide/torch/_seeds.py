"""Seeds that follow from where training is, so that no pause or newcomer repeats a draw."""

from __future__ import annotations

import ctypes
import hashlib
import random
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ebbtide.torch import _script

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# Its 624 words, and the position in them.
_TWISTER_BYTES = 625 * 4


class Generator:
    """One interface to the generators of PyTorch, NumPy and Python, and to the last two modules."""

    def __init__(self, generator: Any) -> None:
        self.source = generator

    def seed(self, seed: int) -> None:
        if isinstance(self.source, torch.Generator):
            self.source.manual_seed(seed)
        elif isinstance(self.source, np.random.Generator):
            bits = self.source.bit_generator
            bits.state = type(bits)(seed).state
        else:
            self.source.seed(seed)

    def state_dict(self) -> Any:
        if isinstance(self.source, np.random.Generator):
            return self.source.bit_generator.state
        if hasattr(self.source, "getstate"):
            return self.source.getstate()
        return self.source.get_state()

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self.source, np.random.Generator):
            self.source.bit_generator.state = state
        elif hasattr(self.source, "setstate"):
            self.source.setstate(state)
        else:
            self.source.set_state(state)

    def mark(self) -> object:
        """Changes with each draw."""
        # This runs twice for each batch, and the twisters would copy their state word by word.
        if self.source is np.random:
            bits = np.random.mtrand._rand._bit_generator
            if type(bits) is np.random.MT19937:
                return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        elif self.source is random:
            twister: Any = random._inst
            fields = id(twister) + object.__basicsize__
            return ctypes.string_at(fields, _TWISTER_BYTES), twister.gauss_next
        state = self.state_dict()
        if isinstance(state, torch.Tensor):
            return ctypes.string_at(state.data_ptr(), state.nbytes)
        if isinstance(state, dict):
            return repr(state)
        return (state[1].tobytes(), state[2:]) if isinstance(state[1], np.ndarray) else state


GLOBAL = (Generator(torch.default_generator), Generator(np.random), Generator(random))

# A process draws its first seed from a far wider range than people choose theirs from.
_began_unseeded = torch.initial_seed() >= 2**32
_marks_at_import = [generator.mark() for generator in GLOBAL]
# The last seed of PyTorch's that was not the script's choice.
_own_seed = torch.initial_seed() if _began_unseeded else None


def is_generator(thing: object) -> bool:
    kind = type(thing)
    return issubclass(kind, GENERATOR_TYPES) and not issubclass(kind, random.SystemRandom)


def reachable(*things: object) -> list[Generator]:
    """The generators that these hold."""
    roots = {str(number): _script.Slot(things, number) for number in range(len(things))}
    reached = (value for _, _, value in _script.reach(roots, lambda _: True))
    return list(map(Generator, filter(is_generator, reached)))


def borrowed(thing: object, held: Sequence[Generator]) -> list[Generator]:
    """The generators that its code draws from though it does not hold them, such as a global."""
    known = {id(each.source) for each in held}
    used = filter(is_generator, _script.used_by(thing))
    return [Generator(each) for each in used if id(each) not in known]


@contextmanager
def keeping(generators: Sequence[Generator]) -> Iterator[None]:
    """Leaves them as they were."""
    states = [generator.state_dict() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.load_state_dict(state)


def derive(count: int, *key: object) -> tuple[int, ...]:
    """`count` unrelated seeds of 32 bits, which is all that the Mersenne Twister takes."""
    return struct.unpack(f"<{count}I", hashlib.shake_128(repr(key).encode()).digest(4 * count))


def nth(seed: int, number: int) -> int:
    """A Weyl sequence: distinct seeds from one, for far less than `derive` takes."""
    return (seed + number * 0x9E3779B9) % 2**32


def seed_each(generators: Sequence[Generator], *key: object) -> None:
    for generator, seed in zip(generators, derive(len(generators), *key), strict=True):
        generator.seed(seed)


def chosen_seed() -> int | None:
    """What the script last gave to `torch.manual_seed`, if anything."""
    return None if torch.initial_seed() == _own_seed else torch.initial_seed()


def seed_torch(device: torch.device, seed: int) -> None:
    global _own_seed
    # `torch.manual_seed` visits every kind of device, and takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    _own_seed = seed
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_all(device: torch.device, *key: object) -> int:
    """Returns one more seed."""
    for_torch, for_numpy, for_python, spare = derive(4, *key)
    seed_torch(device, for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)
    return spare


def seed_the_unseeded(device: torch.device, *key: object) -> None:
    """Has the top of a script that chooses no seed draw the same on each worker and each start."""
    for_torch, *others = derive(3, *key)
    if chosen_seed() is None:
        seed_torch(device, for_torch)
    for generator, mark, seed in zip(GLOBAL[1:], _marks_at_import[1:], others, strict=True):
        if _began_unseeded and generator.mark() == mark:
            generator.seed(seed)
