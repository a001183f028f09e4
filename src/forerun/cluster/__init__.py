"""Running copies of a job on Ray."""
