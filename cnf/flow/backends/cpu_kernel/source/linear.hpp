// Weights and biases at work on a tile, with one thread's share of their gradients.
#pragma once

#include "jets.hpp"
#include "matrices.hpp"
#include "task.hpp"

// A parameter whose entries each meet a vector of samples, such as a bias.
class Coefficients {
  public:
    Coefficients(Parameter parameter, long size)
        : parameter_(parameter), sums_(parameter.gradient ? size : 0) {}

    bool exist() const { return parameter_.values; }
    INLINE real operator[](long index) const { return exist() ? parameter_.values[index] : 0; }

    INLINE void pull_back(long index, vec cotangent) {
        if (parameter_.gradient) sums_[index] += cotangent;
    }

    void hand_in() {
        real* gradient = parameter_.gradient;
        for (vec& sum : sums_) *gradient++ += sum_of_lanes(std::exchange(sum, vec{}));
    }

  private:
    Parameter parameter_;
    Buffer<vec> sums_;
};

// One product serves all rows of the jets.
class Linear {
  public:
    // `index` chooses among matrices that are stacked in the parameter.
    Linear(Parameter weight, long outputs, long inputs, long index = 0)
        : weight_(weight.values ? weight.values + index * outputs * inputs : nullptr),
          gradient_(weight.gradient ? weight.gradient + index * outputs * inputs : nullptr),
          outputs_(outputs), inputs_(inputs), width_((inputs + LANES - 1) / LANES),
          sums_(gradient_ ? outputs * width_ : 0) {}

    void apply(Jet* out, const Jet* in) const {
        multiply(out->rows, {weight_, inputs_, 1}, in->rows, {outputs_, inputs_, COLUMNS, false});
    }

    // Sets the input's cotangent, or adds to it. `scratch` needs the room of `scratch_size`.
    void pull_back(Jet* d_in, const Jet* d_out, const Jet* in, vec* scratch, bool add = false) {
        multiply(d_in->rows, {weight_, 1, inputs_}, d_out->rows, {inputs_, outputs_, COLUMNS, add});
        if (!gradient_) return;
        lanes_to_rows(scratch, in->rows);
        const Numbers cotangents{reinterpret_cast<const real*>(d_out), COLUMNS * LANES, 1};
        multiply(sums_.data(), cotangents, scratch, {outputs_, COLUMNS * LANES, width_, true});
    }

    static long scratch_size(long inputs) { return (inputs + LANES) * COLUMNS; }

    void hand_in() {
        if (!gradient_) return;
        for (long output = 0; output < outputs_; ++output) {
            const real* row = reinterpret_cast<const real*>(&sums_[output * width_]);
            for (long input = 0; input < inputs_; ++input)
                gradient_[output * inputs_ + input] += row[input];
        }
        for (vec& sum : sums_) sum = vec{};
    }

  private:
    // The weight's gradient sums over samples, so there the lanes must run along the inputs.
    void lanes_to_rows(vec* out, const vec* in) const {
        for (long block = 0; block < width_; ++block)
            for (int column = 0; column < COLUMNS; ++column) {
                vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; ++i) {
                    const long input = block * LANES + i;
                    square[i] = input < inputs_ ? in[input * COLUMNS + column] : vec{};
                }
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; ++i)
                    out[(column * LANES + i) * width_ + block] = square[i];
            }
    }

    const real* weight_;
    real* gradient_;
    long outputs_, inputs_, width_;
    Buffer<vec> sums_;
};
