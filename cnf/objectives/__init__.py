"""The losses that training minimises, written on a flow's public methods alone."""
