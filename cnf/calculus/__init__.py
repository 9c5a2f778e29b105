"""Jets, Laplacians of any function and Jacobian operators."""
