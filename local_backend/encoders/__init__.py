"""Embedding models and rerankers: one forward pass for each text, and no KV cache."""
