"""The CPU suite: one module for each kind of thing that is timed."""
