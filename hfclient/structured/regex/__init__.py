"""Regular expressions. Nothing outside this package reads a parse tree or matches a user's pattern."""
