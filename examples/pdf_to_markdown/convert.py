"""Convert a PDF to Markdown: granite-docling writes each page as DocTags, and docling-core joins them."""

import argparse
import json
from pathlib import Path

from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

import mm_models

PROMPT = "Convert this page to docling."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("document", type=Path, help="a PDF, a TIFF or a picture")
    parser.add_argument("output", type=Path, help="a new Markdown file")
    parser.add_argument("--model", default="ibm-granite/granite-docling-258M")
    parser.add_argument("--max-new-tokens", type=int, default=4096, help="for each page")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")

    table = options.output.with_suffix(".doctags.jsonl")  # an interrupted run resumes, and reads no page twice
    result = mm_models.run_batch(
        options.document, table, model=options.model, prompt=PROMPT, max_new_tokens=options.max_new_tokens
    )
    if result.failed or result.cut:
        parser.exit(1, f"{result.failed} page(s) failed, and {result.cut} reached --max-new-tokens. See {table}.\n")

    with table.open(encoding="utf-8") as rows:
        pages = [json.loads(row)["answer"] for row in rows]
    pages = pages[: len(pages) - result.removed]  # those that an earlier, longer version of the file had
    doctags = DocTagsDocument.from_doctags_and_image_pairs(pages, images=None)
    document = DoclingDocument.load_from_doctags(doctags, document_name=options.document.stem)
    options.output.write_text(document.export_to_markdown() + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
