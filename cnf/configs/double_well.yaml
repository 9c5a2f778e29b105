# A standard normal relaxes into two wells: drift (x1 - x1^3, -x2), D = 0.25, up to t = 2.
model: {dim: 2, t1: 2.0}
objective:
  kind: fokker_planck
  drift: double_well
  diffusion: 0.25
  residual_weight: 0.03
  grading: 1.5  # The tails move fast at first,
  emphasis: 0.7  # and the wells soon forget it.
solver: {method: rk4, steps: 8}
train: {steps: 480, batch_size: 256, learning_rate: 3e-2}
