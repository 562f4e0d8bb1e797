# A task for lmms-eval over a local folder. prepare.py writes the folder.
task: read_words
dataset_path: imagefolder
dataset_kwargs:
  data_dir: words
test_split: test
output_type: generate_until
doc_to_visual: image
doc_to_text: "{{question}} Answer with a single word."
doc_to_target: answer
generation_kwargs:
  max_new_tokens: 8
  temperature: 0
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    ignore_case: true
    ignore_punctuation: true
