"""Regular expressions: their dialects, matching, and translation to grammars."""
