"""The flow, its augmented ODE systems, bases, transforms and trace estimators."""
