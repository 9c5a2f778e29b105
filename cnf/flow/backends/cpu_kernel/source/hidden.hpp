// A hidden layer, h = g((W x + b) * gate + shift), with the slopes dh / d(W x).
#pragma once

#include "activations.hpp"
#include "conditioning.hpp"

// The rule for a unit's jets: its output's and, if `sloped`, its slope's, from those of W x.
struct ChainRule {
    bool sloped;

    INLINE void apply(Jet& output, Jet& slope, const Jet& sum, const vec* g) const {
        const Products squares(sum, sum);
        if (sloped) chain(slope, sum, squares, g + 1);
        chain(output, sum, squares, g);
    }

    INLINE void pull_back(Jet& d_sum, vec* d_g, const Jet& d_output, const Jet& d_slope,
                          const Jet& sum, const vec* g) const {
        const Products squares(sum, sum);
        pull_back_chain(d_sum, d_g, d_output, sum, squares, g);
        if (sloped) pull_back_chain(d_sum, d_g + 1, d_slope, sum, squares, g + 1);
    }
};

class Hidden {
  public:
    const long width;
    Linear linear;
    Units outputs, slopes;  // of the last evaluation
    Units d_slopes;         // their cotangents, which a caller sets before `pull_back`

    // `first` counts the hidden units before this layer's.
    Hidden(const Layer& layer, long first, Conditioning& conditioning, Gradients& gradients)
        : width(layer.outputs), linear(layer.weight, width, layer.inputs, gradients),
          outputs(width * VECTORS), slopes(outputs), d_slopes(outputs), layer_(layer), first_(first),
          conditioning_(conditioning), bias_(layer.bias, gradients), sums_(outputs),
          terms_(sums_.size()), shifts_(sums_.size()), gates_(sums_.size(), splat(1)) {}

    // Unless it is to `keep` what `pull_back` needs, it works in place, to stay in the cache.
    template <class Rule>
    void apply(const Jet* in, const Rule& rule, bool keep) {
        Jet *out = outputs.data(), *sums = keep ? sums_.data() : out, *slope = slopes.data();
        const vec* gates = gates_.data();
        const bool gated = conditioning_.gated;
        linear.apply(sums, in);
        if (conditioning_.exists) conditioning_.evaluate(shifts_.data(), gates_.data(), first_, width);
        for (long start = 0, count = width * VECTORS; start < count; start += BATCH) {
            const long stop = std::min(start + BATCH, count);
            Terms* terms = terms_.data() + (keep ? start : 0);
            expand_sums(terms, sums, start, stop);
            for (long i = start; i < stop; ++i)
                rule.apply(out[i], slope[i], sums[i], in_sums(terms[i - start], gates[i], gated).of);
        }
    }

    // Turns the cotangents of the outputs, in place, into those of W x.
    template <class Rule>
    void pull_back(Jet* cotangents, Rule& rule) {
        const bool conditioned = conditioning_.exists, gated = conditioning_.gated;
        const Jet *sums = sums_.data(), *d_slope = d_slopes.data();
        const Terms* terms = terms_.data();
        for (long i = 0, count = width * VECTORS; i < count; ++i) {
            const Jet& sum = sums[i];
            const vec gate = gates_[i], *series = terms[i].of;
            const Terms g = in_sums(terms[i], gate, gated);
            Jet d_sum;
            Terms d_g = {};
            clear(d_sum);
            rule.pull_back(d_sum, d_g.of, cotangents[i], d_slope[i], sum, g.of);
            // Term n of g is series[n] * gate^n, where the series moves with its argument.
            vec d_argument{}, d_gate{};
            UNROLLED for (int n = TERMS - 2; n >= 0; --n) {
                d_argument = d_argument * gate + d_g.of[n] * series[n + 1];
                if (n && gated) d_gate = d_gate * gate + real(n) * d_g.of[n] * series[n];
            }
            d_sum[0] = d_argument * gate;
            for_rows<0, ROWS>([&](int r) { cotangents[i][r] = d_sum[r]; });
            const long unit = i / VECTORS;
            bias_.pull_back(unit, i % VECTORS, d_sum[0]);
            if (conditioned)
                conditioning_.pull_back(first_ + unit, i % VECTORS, d_argument,
                                        d_gate + d_argument * (sum[0] + bias_[unit]), gate);
        }
    }

  private:
    static constexpr long BATCH = 32;  // jets whose series are taken together

    void expand_sums(Terms* terms, const Jet* sums, long start, long stop) const {
        const vec *shifts = shifts_.data(), *gates = gates_.data();
        const bool conditioned = conditioning_.exists;
        expand(layer_, terms, stop - start, [=, bias = bias_](unsigned long i) {
            i += start;
            const vec sum = sums[i][0] + bias[i / VECTORS];
            return conditioned ? sum * gates[i] + shifts[i] : sum;
        });
    }

    // The derivatives in W x, from those in the activation's argument.
    static INLINE Terms in_sums(const Terms& series, const vec& gate, bool gated) {
        Terms g;
        UNROLLED for (int n = 0; n < TERMS; ++n) g.of[n] = series.of[n];
        if (!gated) return g;
        vec power = gate;
        UNROLLED for (int n = 1; n < TERMS; ++n, power *= gate) g.of[n] *= power;
        return g;
    }

    const Layer& layer_;
    const long first_;
    Conditioning& conditioning_;
    Coefficients bias_;
    Units sums_;  // W x
    Buffer<Terms> terms_;
    Buffer<vec> shifts_, gates_;
};
