"""The contract: checks of what an endpoint really sends, before the client repairs it."""
