"""Constrained decoding: grammars, users' guides and tool calls, behind `TokenConstraint`."""
