"""What a processor does differently when it runs from an export's own copy of the code."""

import os
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin
from transformers.dynamic_module_utils import custom_object_save

from ..processing.settings import ProcessorFiles


class ExportedProcessor(ProcessorMixin):
    files: ProcessorFiles

    def save_pretrained(self, save_directory: str | os.PathLike[str], *arguments: Any, **keywords: Any) -> list[str]:
        """Saves the code too, since nothing else could load the folder."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        code = custom_object_save(self, save_directory)
        self.files = self.files.naming(f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}")
        return [*map(str, code), *super().save_pretrained(save_directory, *arguments, **keywords)]
