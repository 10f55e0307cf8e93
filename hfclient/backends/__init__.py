"""The `Backend` interface, the runtimes that it waits through, and backends that wrap others."""
