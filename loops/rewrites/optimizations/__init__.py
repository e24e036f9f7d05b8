"""Rules that replace ops with equivalents that compile or run faster."""
