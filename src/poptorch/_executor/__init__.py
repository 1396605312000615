"""``PoplarExecutor`` and its parts, one job to a file."""
