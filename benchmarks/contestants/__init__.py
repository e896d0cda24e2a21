"""What runs in the benchmarks' worker processes, one library to a file."""
