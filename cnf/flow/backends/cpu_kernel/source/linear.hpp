// Weights and biases at work on a tile.
#pragma once

#include "gradients.hpp"

// A parameter whose entries each meet a vector of samples, such as a bias.
class Coefficients {
  public:
    Coefficients(Parameter parameter, Gradients& gradients)
        : values_(parameter.values), gradient_(gradients.open(parameter, parameter.size, 1)) {}

    INLINE real operator[](long index) const { return values_ ? values_[index] : 0; }

    INLINE void pull_back(long index, int v, vec cotangent) {
        if (gradient_) gradient_->add(index, v, cotangent);
    }

  private:
    const real* values_;
    Gradient* gradient_;
};

// One product serves all rows of the jets.
class Linear {
  public:
    // `index` chooses among matrices that are stacked in the parameter.
    Linear(Parameter weight, long outputs, long inputs, Gradients& gradients, long index = 0)
        : weight_(weight.values ? weight.values + index * outputs * inputs : nullptr),
          gradient_(gradients.open(weight, outputs, inputs, index)), outputs_(outputs),
          inputs_(inputs) {}

    void apply(Jet* out, const Jet* in) const {
        multiply(out->rows, {weight_, inputs_, 1}, in->rows, {outputs_, inputs_, COLUMNS, false});
    }

    // Sets the input's cotangent, or adds to it.
    void apply_transposed(Jet* d_in, const Jet* d_out, bool add = false) const {
        multiply(d_in->rows, {weight_, 1, inputs_}, d_out->rows, {inputs_, outputs_, COLUMNS, add});
    }

    void add_gradient(const Jet* d_out, const Jet* in) {
        if (gradient_) gradient_->add(d_out, in);
    }

    void pull_back(Jet* d_in, const Jet* d_out, const Jet* in, bool add = false) {
        apply_transposed(d_in, d_out, add);
        add_gradient(d_out, in);
    }

  private:
    const real* weight_;
    Gradient* gradient_;
    long outputs_, inputs_;
};
