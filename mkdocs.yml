site_name: mm_models
strict: true
exclude_docs: docstrings.py
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # it reads the source, and so never imports torch
            docstring_section_style: list
            extensions: [docs/docstrings.py]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Tutorial: index.md
  - How to:
      - Loading models: loading.md
      - Quantisation: quantization.md
      - Pictures and messages: inputs.md
      - PDF and TIFF documents: documents.md
      - Video: video.md
      - Continuous batching and structured output: engine.md
      - Classification with given choices: choices.md
      - Tool calling: tools.md
      - Image generation and editing: drawing.md
      - Data sets: data.md
      - Fine-tuning: finetuning.md
      - DPO and GRPO: preferences.md
      - DPO and GRPO for drawing: drawing-rewards.md
      - Evaluation: evaluation.md
      - Batch inference and OCR: batch.md
      - Serving: serving.md
      - The browser page: page.md
      - Saving and sharing: sharing.md
      - GPUs and memory: gpus.md
      - Multi-GPU: multi-gpu.md
      - Performance: performance.md
  - Models:
      - SmolVLM: models/smolvlm.md
      - Janus-Pro: models/janus_pro.md
      - Chameleon: models/chameleon.md
      - BAGEL: models/bagel.md
      - Mllama: models/mllama.md
      - Molmo: models/molmo.md
  - API reference: api.md
  - Limits: limits.md
  - Contributing:
      - Architecture: contributing/architecture.md
      - Reading a family's code: contributing/families.md
      - Adding a family: contributing/adding-a-family.md
      - Verification: contributing/verification.md
      - Testing: contributing/testing.md
