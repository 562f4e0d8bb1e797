"""Which cases of a sweep `make test` runs. `make test-full` runs them all."""

from collections import defaultdict
from zlib import crc32

import pytest


def sweep(cases, *always):
    """For `parametrize`: all `cases`, marked as exhaustive but for those named in `always`."""
    cases = list(cases)
    assert always and all(case in cases for case in always), f"{always} must be among {cases}"
    values = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [
        pytest.param(*value, marks=() if case in always else pytest.mark.exhaustive)
        for case, value in zip(cases, values, strict=True)
    ]


def with_one_family_each(items, families):
    """Of each test that sweeps families, one case. It follows from the test's name, so the families take turns."""
    swept = defaultdict(list)
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value in families for value in values):
            swept[item.parent, item.originalname].append(item)
    left_out = set()
    for (parent, test), cases in swept.items():
        if parent.path.parent.name != "conformance":
            name = parent.name if isinstance(parent, pytest.Class) else test  # a class's tests share their fixture
            del cases[crc32(name.encode()) % len(cases)]
            left_out.update(cases)
    return [item for item in items if item not in left_out]
