# Eight bosons in a plane, in a trap, which repel by 3 exp(-2 r^2). Their energy is 17.206(4).
model: {shape: [8, 2], field: pairs}
objective:
  kind: ground_state
  potential:
    kind: particles
    omega: 1
    pair: {kind: gaussian, strength: 3, width: 0.5}
