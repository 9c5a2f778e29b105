model: {dim: 10}
objective:
  kind: fokker_planck
  drift: {kind: ornstein_uhlenbeck, rate: 0.5, last_rate: 2, rotation: 1, centre: 1}
  diffusion: 0.25
