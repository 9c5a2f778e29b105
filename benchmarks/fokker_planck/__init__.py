"""Fokker-Planck problems that state only their equation, judged against independent truths."""
