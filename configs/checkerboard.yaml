# Eight squares with sharp edges: the hardest of the toys.
data: {toy: checkerboard}
model: {hidden: [64, 64], activation: tanh, time_degree: 3}
solver: {method: rk4, steps: 8}
train: {steps: 1000, learning_rate: 1.5e-2}
