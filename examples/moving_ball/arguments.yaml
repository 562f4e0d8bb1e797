# TrainingArguments for `mm-models finetune --arguments`.
eval_strategy: "no"  # the test clips are measured before and after training, not in between
