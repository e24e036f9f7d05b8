"""The job factories that the sections time, and their models and data."""
