"""Several GPUs, through DeepSpeed."""
