# The problem of ornstein_uhlenbeck.yaml in 100 dimensions.
model: {dim: 100}
objective:
  kind: fokker_planck
  drift: {kind: ornstein_uhlenbeck, rate: 0.5, last_rate: 2, rotation: 1, centre: 1}
  diffusion: 0.25
  time_points: 4
solver: {method: rk4, steps: 4}
train: {steps: 600, batch_size: 64}
