"""SmolVLM (Idefics3), the small default, and SmolVLM2, which also takes video."""
