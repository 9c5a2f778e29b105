"""Reading and writing tables, choosing their columns, and toy densities."""
