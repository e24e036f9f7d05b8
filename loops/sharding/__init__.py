"""Turns a step that was traced for one device into one step for each replica, with the same result."""
