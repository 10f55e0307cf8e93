"""GBNF, and the compiler from JSON Schema to Lark."""
