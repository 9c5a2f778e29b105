model:
  names: [voltage, recovery]
  t1: 100
  base: {kind: gaussian, mean: [-1, -0.4], scale: [0.2, 0.1]}
objective: {kind: fokker_planck, drift: "physics.py:neuron", diffusion: [0.04, 0.002]}
