model: {dim: 10, t1: 2, base: {kind: gaussian, scale: 0.5}}
objective: {kind: fokker_planck, drift: "physics.py:ten_wells", diffusion: 0.25}
