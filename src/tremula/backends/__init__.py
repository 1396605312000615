"""Two ways to run a routine, with one meaning: directly, or compiled by Inductor."""
