model:
  dim: 1
  t1: 2
  transform: {positive: x1}
  base: {kind: gaussian, mean: 0.6931471805599453, scale: 0.25}  # that of log x
objective: {kind: fokker_planck, drift: "physics.py:reverting", diffusion: "physics.py:proportional"}
