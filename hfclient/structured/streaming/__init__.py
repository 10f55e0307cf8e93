"""Parsers for text that is still arriving."""
