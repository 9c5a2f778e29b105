"""Figures of flows and arrays. Nothing here reads a run folder or changes global state."""
