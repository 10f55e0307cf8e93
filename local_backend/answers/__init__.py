"""What happens to a reply between the engine and the caller: closing, respelling and scoring."""
