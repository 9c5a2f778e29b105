model: {dim: 2}
objective: {kind: fokker_planck, drift: "physics.py:ring", diffusion: 0.5, stationary: true}
