"""The fast paths for CPUs."""
