"""Continuous batching: each step schedules, runs the model, and accepts the sampled tokens."""
