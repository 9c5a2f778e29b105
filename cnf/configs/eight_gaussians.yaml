# Eight separate Gaussians on a circle.
data: {toy: eight_gaussians}
model: {hidden: [64, 64], activation: tanh, time_degree: 3}
solver: {method: rk4, steps: 8}
train: {steps: 600, learning_rate: 1e-2}
