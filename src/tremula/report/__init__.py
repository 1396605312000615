"""What was compiled, and where time and memory went."""
