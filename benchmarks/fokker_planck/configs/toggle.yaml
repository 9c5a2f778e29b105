model:
  names: [first, second]
  transform: {positive: [first, second]}
objective:
  kind: fokker_planck
  drift: physics.py:toggle
  diffusion: physics.py:births
  stationary: true
