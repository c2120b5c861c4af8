"""Random payloads and filters, from so few keys and values that they often meet."""

import uuid

KEYS = ["a", "b", "x.y"]
PATHS = ["a", "a", "b", "b", '"x.y"', "a[]", "a.b", "a[].b", "b.a", "b.a[]", "b[][]", "a.a.a", "z"]
TIMES = ["2024-02-29", "2024-03-01T00:30:00+01:00", "2024-03-01 12:00:00.5", "1969-07-20T20:17Z"]
TEXTS = ["", "red", "red ", "é\0", "long" * 20, "long" * 21, "2024-02-30", *TIMES]
INTEGERS = [-(2**63), -2, 0, 1, 3, 2**53 + 1]
SCALARS = [None, None, True, False, -0.0, 1.0, 2.5, -1e300, 2**70, *INTEGERS, *TEXTS]
IDS = [*range(12), 2**64 - 1, *(str(uuid.UUID(int=n * 2**124 + 0xABC)) for n in range(12))]


def value(rng, depth=0):
    kind = rng.random() * (1 if depth < 3 else 0.5)
    if kind < 0.5:
        return rng.choice(SCALARS)
    if kind < 0.75:
        return [value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return payload(rng, depth + 1)


def payload(rng, depth=0):
    return {key: value(rng, depth) for key in KEYS if rng.random() < 0.7}


def _bounds(rng, choices):
    return {
        name: rng.choice(choices)
        for name in rng.sample(["gt", "gte", "lt", "lte"], 2)[:: rng.choice([1, 2])]
    }


def condition(rng, depth=0):
    key, some = rng.choice(PATHS), rng.sample(rng.choice([TEXTS, INTEGERS]), rng.randrange(6))
    simple = [
        {"key": key, "match": {"value": rng.choice([True, False, *INTEGERS, *TEXTS])}},
        {"key": key, "match": {"any": some}},
        {"key": key, "match": {"except": some}},
        {"key": key, "range": _bounds(rng, [-2.0, 0.0, 1.0, 2.5, 2.0**53, 1e300])},
        {"key": key, "range": _bounds(rng, ["2024-02-29T00:00:00Z", "2024-02-29T23:30:00Z"])},
        {"is_empty": {"key": key}},
        {"is_null": {"key": key}},
        {"key": key, rng.choice(["is_empty", "is_null"]): rng.random() < 0.5},
        {"has_id": rng.sample(IDS, 12)},
    ]
    return filtering(rng, depth + 1) if depth < 2 and rng.random() < 0.2 else rng.choice(simple)


def filtering(rng, depth=0):
    clauses = rng.sample(["must", "should", "must_not"], rng.choice([1, 1, 2]))
    counts = {"must": [1, 1, 2], "should": [0, 1, 2, 3], "must_not": [1, 1, 2]}
    return {c: [condition(rng, depth) for _ in range(rng.choice(counts[c]))] for c in clauses}
