"""Pictures: from a message's parts to the prompt's tokens, and on to the model."""
