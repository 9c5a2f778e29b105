# Two interleaved half circles. `make run` trains this one.
data: {toy: moons}
model: {hidden: [64, 64]}
train: {seconds: 45, learning_rate: 1.5e-2, compile: false}
