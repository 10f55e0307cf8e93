"""The two clients, and what happens to a call above the backend."""
