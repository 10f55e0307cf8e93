"""JSON Schema: from types, resolved, validated, and relaxed for a server."""
