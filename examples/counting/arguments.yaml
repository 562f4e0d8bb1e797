# TrainingArguments for `mm-models finetune --arguments`.
eval_strategy: "no"  # the test pictures are measured before and after training, not in between
