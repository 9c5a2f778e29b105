# Hooke's atom: two electrons in a harmonic trap, V = (r1^2 + r2^2) / 8 + 1 / r12. Its energy is 2.
model: {dim: 6, time_degree: 1}
objective: {kind: ground_state, potential: hooke}
solver: {method: rk4, steps: 2}
train: {steps: 600, batch_size: 1024, learning_rate: 3e-2, evaluation_samples: 131072}
