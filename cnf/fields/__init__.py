"""Vector fields: each gives its velocity, its divergence and their jets."""
