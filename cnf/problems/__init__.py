"""Built-in drifts, potentials and targets, with their answers. Training never sees those."""
