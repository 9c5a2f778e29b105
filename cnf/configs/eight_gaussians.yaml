# Eight separate Gaussians on a circle.
data: {toy: eight_gaussians}
train: {steps: 600}
