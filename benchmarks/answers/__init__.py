"""What the benchmarks of right answers share."""
