model: {names: [position, speed]}
objective: {kind: fokker_planck, drift: "physics.py:duffing", diffusion: [0, 0.4], stationary: true}
