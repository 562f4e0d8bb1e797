"""For the reference: griffe shows `>>>` lines as code only under the heading "Examples"."""

import griffe


class Examples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
