"""Rules that make random ops reproducible from the seed of the run, and fast under XLA."""
