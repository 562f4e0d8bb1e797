"""The authors' numbers, wherever the weights lie."""

import pytest
import torch

from mm_models import optimize
from tests.checkpoints import SETS, SETS_FOLDER
from tests.conformance.checks import check_batch, check_chat, check_image, check_loss, checks_of
from tests.devices.pretend.ledger import ledger

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at")

# Every family, and every kind of decoder layer.
KINDS = ["bagel", "chameleon_anole", "janus_pro_hf", "mllama", "molmo_e"]


def run_checks(name, model, processor, wanted, each=None):
    """The set's cases for these checks; of each, all or only the last few."""
    cases = list(checks_of(SETS_FOLDER / name))
    for check in wanted:
        for arguments in [arguments for _, own, arguments in cases if own is check][-(each or 0) :]:
            check(model, processor, *arguments)


def device_map(model, places):
    """The embeddings on the first place, the decoder's layers in turn, and all the rest further on."""
    decoder = "model.language_model"
    layers = {f"{decoder}.layers.{i}": places[(i + 1) % 3] for i in range(len(model.model.language_model.layers))}
    own = {
        f"{decoder}.{name}": places[2] for name, _ in model.model.language_model.named_children() if name != "layers"
    }
    parts = [f"model.{name}" for name, _ in model.model.named_children() if name != "language_model"]
    rest = {name: places[(i + 1) % 3] for i, name in enumerate(parts)}
    return own | layers | rest | {f"{decoder}.embed_tokens": places[0], "lm_head": places[2]}


@pytest.mark.parametrize("name", SETS)
def test_on_one_gpu(load, name):
    wanted = (check_chat, check_image, check_loss, check_batch)
    run_checks(name, *load(name, device_map="cuda:1"), wanted, each=None if name in KINDS else 1)


@pytest.mark.parametrize("name", KINDS)
def test_with_cuda_graphs(load, name):
    model, processor = load(name, device_map="cuda:1")
    run_checks(name, optimize(model), processor, (check_chat, check_image, check_batch), each=2)
    assert ledger.replays > 5 * ledger.captures > 0


@pytest.mark.parametrize("name", KINDS)
def test_spread_over_three_gpus(load, tiny, name):
    model, processor = load(name, device_map=device_map(tiny(name)[0], (0, 1, 2)))
    assert {weight.device.index for weight in model.parameters()} == {0, 1, 2}
    run_checks(name, model, processor, (check_image, check_batch), each=2)


@pytest.mark.parametrize("name", KINDS)
def test_offloaded_to_the_host_and_the_disk(load, tiny, name, tmp_path):
    model, processor = load(name, device_map=device_map(tiny(name)[0], (1, "cpu", "disk")), offload_folder=tmp_path)
    assert {weight.device for weight in model.parameters()} == {torch.device("cuda:1"), torch.device("meta")}
    run_checks(name, model, processor, (check_image, check_batch), each=1)
