"""Values that are copied from a source: their schemas, their passages, and the checking of answers."""
