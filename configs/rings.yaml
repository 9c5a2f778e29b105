# Two circles, one inside the other.
data: {toy: rings}
model: {hidden: [64, 64], activation: tanh, time_degree: 3}
solver: {method: rk4, steps: 8}
train: {steps: 700, learning_rate: 1e-2}
