"""The list of families, and which of them a checkpoint belongs to."""

from ..bagel.family import BAGEL
from ..chameleon.family import CHAMELEON
from ..checkpoints.source import Source
from ..core.family import Family
from ..janus_pro.family import JANUS_PRO
from ..mllama.family import MLLAMA
from ..molmo.family import MOLMO
from ..processing.processor_files import OWN_FILE
from ..smolvlm.family import SMOLVLM

FAMILIES = (SMOLVLM, JANUS_PRO, CHAMELEON, BAGEL, MLLAMA, MOLMO)
BY_MODEL_TYPE = {config.model_type: family for family in FAMILIES for config in family.configs}


def family_of(source: Source) -> Family | None:
    """For a checkpoint, an adapter or a saved processor."""
    if model_type := source.model_type() or source.json(OWN_FILE).get("model_type") or source.base().model_type():
        return BY_MODEL_TYPE.get(model_type)
    base = source.base()
    return next((family for family in FAMILIES if any(config.recognises(base) for config in family.configs)), None)
