# DW-4: the Boltzmann density of four points with a double well for each pair. log Z is 32.890(1).
model: {shape: [4, 2], field: pairs}
objective:
  kind: reverse_kl
  target:
    kind: boltzmann
    energy:
      kind: particles
      tether: 1
      pair: {kind: polynomial, quadratic: -4, quartic: 0.9, distance: 4}
