model:
  dim: 1
  t1: 12
  base: {kind: gaussian, mean: 1, scale: 0.2}
objective: {kind: fokker_planck, drift: "physics.py:rocked_wells", diffusion: 0.12}
