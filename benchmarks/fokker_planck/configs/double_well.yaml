model: {dim: 2, t1: 2}
objective: {kind: fokker_planck, drift: double_well, diffusion: 0.25}
