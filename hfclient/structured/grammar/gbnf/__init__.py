"""GBNF, with the meaning that it has in llama.cpp: parsed, matched, and written for each engine."""

from hfclient.structured.grammar.gbnf.analysis import check_grammar, parse
from hfclient.structured.grammar.gbnf.syntax import ESCAPE, tokenize
from hfclient.structured.grammar.gbnf.writing import normalise

__all__ = ["ESCAPE", "check_grammar", "normalise", "parse", "tokenize"]
