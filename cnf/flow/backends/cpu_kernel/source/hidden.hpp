// A hidden layer, h = g((W x + b) * gate + shift), with the slopes dh / d(W x).
#pragma once

#include "activations.hpp"
#include "conditioning.hpp"

// What one evaluation of a layer leaves for the later layers and for the backward pass.
struct Activity {
    Units sums, outputs, slopes;
    Buffer<Terms> terms;
    Buffer<vec> shifts, gates;

    explicit Activity(long width)
        : sums(width * VECTORS), outputs(sums), slopes(sums), terms(sums.size()),
          shifts(sums.size()), gates(sums.size(), splat(1)) {}
};

class Hidden {
  public:
    Linear linear;

    // `first` counts the hidden units before this layer's.
    Hidden(const Layer& layer, long first)
        : linear(layer.weight, layer.outputs, layer.inputs), layer_(layer), first_(first),
          bias_(layer.bias, layer.outputs) {}

    void apply(Activity& own, const Jet* in, const Conditioning& conditioning, const Basis& basis) {
        const long count = layer_.outputs * VECTORS;
        linear.apply(own.sums.data(), in);
        if (conditioning.exists)
            conditioning.evaluate(own.shifts.data(), own.gates.data(), first_, layer_.outputs, basis);
        for (long i = 0; i < count; ++i) {
            const vec sum = own.sums[i][0] += bias_[i / VECTORS];
            own.terms[i].of[0] = sum * own.gates[i] + own.shifts[i];
        }
        expand(layer_, own.terms);
        for (long i = 0; i < count; ++i) {
            const Terms g = gated(own.terms[i], own.gates[i]);
            const Products squares(own.sums[i], own.sums[i]);
            chain(own.outputs[i], own.sums[i], squares, g.of);
            chain(own.slopes[i], own.sums[i], squares, g.of + 1);
        }
    }

    // Gives the cotangents of W x from those of the outputs and of the slopes.
    void pull_back(Jet* d_sums, const Jet* d_outputs, const Jet* d_slopes, const Activity& own,
                   Conditioning& conditioning, const Basis& basis) {
        for (long i = 0; i < layer_.outputs * VECTORS; ++i) {
            const Jet& sum = own.sums[i];
            const vec gate = own.gates[i], *series = own.terms[i].of;
            const Terms g = gated(own.terms[i], gate);
            const Products squares(sum, sum);
            Jet d_sum;
            Terms d_g = {};
            clear(d_sum);
            pull_back_chain(d_sum, d_g.of, d_outputs[i], sum, squares, g.of);
            pull_back_chain(d_sum, d_g.of + 1, d_slopes[i], sum, squares, g.of + 1);
            // Term n of g is series[n] * gate^n, where the series moves with its argument.
            vec d_argument{}, d_gate{};
            UNROLLED for (int n = TERMS - 2; n >= 0; --n) {
                d_argument = d_argument * gate + d_g.of[n] * series[n + 1];
                if (n) d_gate = d_gate * gate + real(n) * d_g.of[n] * series[n];
            }
            d_sum[0] = d_argument * gate;
            for_rows<0, ROWS>([&](int r) { d_sums[i][r] = d_sum[r]; });
            bias_.pull_back(i / VECTORS, d_sum[0]);
            if (conditioning.exists)
                conditioning.pull_back(first_ + i / VECTORS, i % VECTORS, basis, d_argument,
                                       d_gate + d_argument * sum[0], gate);
        }
    }

    void hand_in() {
        linear.hand_in();
        bias_.hand_in();
    }

  private:
    // The derivatives in W x, from those in the activation's argument.
    static INLINE Terms gated(const Terms& series, vec gate) {
        Terms g;
        vec power = splat(1);
        UNROLLED for (int n = 0; n < TERMS; ++n, power *= gate) g.of[n] = series.of[n] * power;
        return g;
    }

    const Layer& layer_;
    const long first_;
    Coefficients bias_;
};
