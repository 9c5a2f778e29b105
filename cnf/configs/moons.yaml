# Two interleaved half circles. `make run` trains this one.
data: {toy: moons}
