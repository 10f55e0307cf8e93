"""Attention and matrix products: `torch_attention` for any device, and a folder for each device."""
