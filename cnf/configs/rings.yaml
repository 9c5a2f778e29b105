# Two circles, one inside the other.
data: {toy: rings}
train: {steps: 1000}
