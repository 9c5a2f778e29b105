# Eight squares with sharp edges: the hardest of the toys.
data: {toy: checkerboard}
model: {hidden: [64, 64], activation: tanh, time_degree: 3}
train: {seconds: 100, learning_rate: 1.5e-2, compile: false}
