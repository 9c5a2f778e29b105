data: {toy: rings}
model: {hidden: [64, 64]}
train: {steps: 2000, learning_rate: 1e-2}
