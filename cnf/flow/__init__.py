"""The flow, its augmented ODEs and their back ends, bases, transforms and trace estimators."""
