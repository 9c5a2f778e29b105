model:
  names: [prey, predators]
  t1: 8
  transform: {positive: [prey, predators]}
  base: {kind: gaussian, mean: [1, -1], scale: 0.2}  # that of the logarithms
objective: {kind: fokker_planck, drift: "physics.py:predation", diffusion: "physics.py:weather"}
