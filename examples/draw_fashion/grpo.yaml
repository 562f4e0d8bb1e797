learning_rate: 1e-3  # these models are tiny
# Both keep the variety: prompts that are drawn well already move little, and no prompt moves far.
scale_rewards: batch
beta: 0.1
