"""The run folder: its format, writing it safely, and reading it back as a flow."""
