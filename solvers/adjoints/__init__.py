"""The ways to differentiate a solve: through its steps, or by the continuous adjoint."""
