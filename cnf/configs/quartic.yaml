# The ground state of V = x^4, whose energy is 0.66798626.
model: {dim: 1, hidden: [16, 16], time_degree: 1}
objective: {kind: ground_state, potential: quartic}
solver: {method: rk4, steps: 3}
train: {steps: 600, batch_size: 2048, learning_rate: 5e-2, evaluation_samples: 262144}
