# A standard normal relaxes into two wells: drift (x1 - x1^3, -x2), D = 0.25, up to t = 2.
model: {dim: 2, t1: 2.0}
objective: {kind: fokker_planck, drift: double_well, diffusion: 0.25}
