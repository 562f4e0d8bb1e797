site_name: mm_models
strict: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Quick start: index.md
  - Pictures and messages: inputs.md
  - What loads from where: loading.md
  - Models:
      - SmolVLM: models/smolvlm.md
      - Janus-Pro: models/janus_pro.md
      - Chameleon: models/chameleon.md
      - BAGEL: models/bagel.md
      - Mllama: models/mllama.md
      - Molmo: models/molmo.md
      - What was verified: verification.md
  - Guides:
      - Many requests at once: engine.md
      - Serving: serving.md
      - Batch runs: batch.md
      - Drawing: drawing.md
      - Fine-tuning: finetuning.md
      - Preferences and rewards: preferences.md
      - Evaluation: evaluation.md
      - Data formats: data.md
      - Performance: performance.md
      - GPUs and memory: gpus.md
      - Several GPUs: multi-gpu.md
      - Sharing: sharing.md
  - API reference: api.md
  - Inside:
      - Architecture: architecture.md
      - Adding a family: adding-a-family.md
