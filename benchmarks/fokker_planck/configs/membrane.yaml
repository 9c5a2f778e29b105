model:
  names: [deflection, pressure]
  t1: 3e-3
  base: {kind: gaussian, mean: [2.0e-8, 1.0e+5], scale: [6.0e-8, 1000]}
objective: {kind: fokker_planck, drift: "physics.py:membrane", diffusion: [8.0e-12, 1.5e+9]}
