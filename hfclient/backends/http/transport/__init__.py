"""Moving bytes: connection pools, read deadlines, gzip and server-sent events."""
