# Four separated Gaussians, known only up to their normalising constant.
model: {dim: 2, time_degree: 2}
objective:
  kind: reverse_kl
  target: {kind: mixture, means: [[3, 3], [-3, 3], [3, -3], [-3, -3]], scale: 0.5}
solver: {method: rk4, steps: 6}
train: {steps: 500, batch_size: 512, evaluation_samples: 32768}
