"""Python values as the fields of the messages that several calls share."""

import operator

from ebbtide import _api

MAX_UINT32 = 2**32 - 1
MAX_UINT64 = 2**64 - 1


def duration(seconds: float) -> _api.Duration:
    whole, nanos = divmod(round(seconds * 1e9), 10**9)
    return _api.Duration(seconds=whole, nanos=nanos)


def sizes(min: int, max: int) -> _api.Sizes:
    min, max = operator.index(min), operator.index(max)
    if not 1 <= min <= max <= MAX_UINT32:
        raise ValueError(f"{min}..{max} is no range of sizes: it needs 1 <= min <= max")
    return _api.Sizes(min=min, max=max)


def counts(**named: int) -> list[int]:
    for name, count in named.items():
        if operator.index(count) < 0:
            raise ValueError(f"{name}={count} is negative")
    return [operator.index(count) for count in named.values()]
