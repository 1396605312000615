"""The parts of a session: what it makes of a model, its options and its optimiser."""
