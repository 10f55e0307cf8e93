"""The backend for servers."""
