"""Python values as the fields of the messages that several calls share."""

import operator

_MAX_RANKS = 2**32 - 1


def duration(seconds: float) -> dict[str, int]:
    whole, nanos = divmod(round(seconds * 1e9), 10**9)
    return {"seconds": whole, "nanos": nanos}


def sizes(least: int, most: int) -> dict[str, int]:
    least, most = operator.index(least), operator.index(most)
    if not 1 <= least <= most <= _MAX_RANKS:
        raise ValueError(f"{least}..{most} is no range of sizes: it needs 1 <= min <= max")
    return {"min": least, "max": most}


def counts(**named: int) -> list[int]:
    for name, count in named.items():
        if operator.index(count) < 0:
            raise ValueError(f"{name}={count} is negative")
    return [operator.index(count) for count in named.values()]
