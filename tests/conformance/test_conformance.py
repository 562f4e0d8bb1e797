import pytest

from tests.checkpoints import SETS, SETS_FOLDER
from tests.conformance.checks import checks_of

CASES = [
    pytest.param(name, check, arguments, id=f"{name}/{case}")
    for name in SETS
    for case, check, arguments in checks_of(SETS_FOLDER / name)
]


@pytest.mark.filterwarnings("ignore:The model was trained at")
@pytest.mark.parametrize(("name", "check", "arguments"), CASES)
def test_the_authors_numbers_are_reproduced(tiny, name, check, arguments):
    model, processor = tiny(name)
    check(model, processor, *arguments)
    model.zero_grad()
