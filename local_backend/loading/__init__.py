"""Finding, downloading and loading a model, and sizing its memory."""
