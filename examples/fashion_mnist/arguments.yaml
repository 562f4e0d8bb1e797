# TrainingArguments for `mm-models finetune --arguments`.
learning_rate: 5e-4
num_train_epochs: 3
bf16: true  # leave it out on a CPU without native bfloat16, where it is slower
eval_strategy: "no"  # the test pictures are measured before and after training, not in between
