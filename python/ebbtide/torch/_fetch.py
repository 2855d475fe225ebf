"""Loads and collates samples, each with random draws that follow from its place in the order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from ebbtide.torch import _fingerprint, _script, _seeds
from ebbtide.torch._seeds import Generator


class Request(NamedTuple):
    keys: Sequence[Any]
    # With a sample's place in it, this decides the sample's draws.
    sequence: object
    start: int


class Probe(NamedTuple):
    """Asks for the fingerprint. A dataset may open files, so it is read only where it always is."""

    keys: Sequence[Any]


class Seeder:
    """Seeds only the generators that loading has been seen to use: each costs 10 µs a sample."""

    def __init__(self, *users: object) -> None:
        self._users = users
        self.used: list[Generator] = []

    @cached_property
    def generators(self) -> dict[Generator, tuple[str, int]]:
        """Each with a name that does not depend on which other modules this process has loaded."""
        held = _seeds.reachable(*self._users)
        held += [each for user in self._users for each in _seeds.borrowed(user, held)]
        held = list({id(each.source): each for each in held}.values())
        names = {each: ("", number) for number, each in enumerate([*_seeds.GLOBAL, *held])}
        seen = {id(each.source) for each in held}
        namesakes: defaultdict[str, Iterator[int]] = defaultdict(count)
        for name, value in _script.own_globals():
            if _seeds.is_generator(value) and id(value) not in seen:
                seen.add(id(value))
                names[Generator(value)] = name, next(namesakes[name])
        return names

    def seed(self, *key: object) -> None:
        for generator in self.used:
            generator.seed(*_seeds.derive(1, *key, self.generators[generator]))

    def run(self, load: Callable[[], Any]) -> Any:
        """Runs `load` again if it has drawn from a generator that `seed` left out."""
        while True:
            marks = [(each, each.mark()) for each in self.generators if each not in self.used]
            loaded = load()
            drawn = [generator for generator, mark in marks if generator.mark() != mark]
            if not drawn:
                return loaded
            self.used += drawn


class Fetcher:
    """The dataset that the DataLoader sees: its indices are requests, and its samples batches."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self._collate = collate
        self._seeder = Seeder(dataset, collate)

    def __getitem__(self, request: Request | Probe | None) -> Any:
        if isinstance(request, Probe):
            return self._probe(Request(request.keys, "probe", 0))
        return request and self._seeder.run(lambda: self._batch(request))

    def _probe(self, request: Request) -> _fingerprint.Fingerprint:
        def load() -> list[Any]:
            return [self._sample(request, number) for number in range(len(request.keys))]

        return _fingerprint.take(self.dataset, lambda: self._seeder.run(load))

    def _batch(self, request: Request) -> Any:
        if self._seeder.used:
            samples = [self._sample(request, number) for number in range(len(request.keys))]
            self._seeder.seed(request.sequence, request.start, "collate")
        elif getattr(self.dataset, "__getitems__", None):
            samples = self.dataset.__getitems__(request.keys)
        else:
            samples = [self.dataset[key] for key in request.keys]
        return self._collate(samples)

    def _sample(self, request: Request, number: int) -> Any:
        self._seeder.seed(request.sequence, request.start + number)
        return self.dataset[request.keys[number]]
