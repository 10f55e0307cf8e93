"""Forward passes over a step's tokens, and the choice of the fastest that is right."""
