"""Which cases of a sweep `make test` runs. `make test-full` runs them all."""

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
