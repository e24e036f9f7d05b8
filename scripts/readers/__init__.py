"""Reads data files into tables of raw cells, or into arrays."""
