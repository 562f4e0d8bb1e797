"""SmolVLM (Idefics3): the small default."""
