"""Mllama (Llama 3.2 Vision): cross-attention over a tiled ViT."""
