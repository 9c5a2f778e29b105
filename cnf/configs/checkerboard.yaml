# Eight squares with sharp edges: the hardest of the toys.
data: {toy: checkerboard}
train: {steps: 2000}
