model:
  names: [position, speed]
  t1: 4
  base: {kind: gaussian, mean: [0, 8], covariance: [[0.5, 0], [0, 0.5]]}
objective: {kind: fokker_planck, drift: "physics.py:duffing", diffusion: [0, 0.4]}
