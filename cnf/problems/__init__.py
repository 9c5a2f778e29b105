"""Built-in drifts, potentials and targets, with known answers that only the reports use."""
