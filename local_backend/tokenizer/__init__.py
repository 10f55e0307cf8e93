"""Tokens as bytes, and markers that may be special tokens."""
