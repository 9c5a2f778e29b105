# Drift A (1 - x) in 10 dimensions, D = 0.25, up to t = 1. A has rates from 0.5 to 2 on its
# diagonal, 1 just above it and -1 just below.
model: {dim: 10}
objective:
  kind: fokker_planck
  drift: {kind: ornstein_uhlenbeck, rate: 0.5, last_rate: 2, rotation: 1, centre: 1}
  diffusion: 0.25
  time_points: 4
solver: {method: rk4, steps: 4}
train: {steps: 600, batch_size: 128, learning_rate: 8e-2}
