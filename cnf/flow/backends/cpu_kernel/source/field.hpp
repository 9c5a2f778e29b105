// The whole network on one tile. `activate` goes first, and the other methods use what it leaves.
#pragma once

#include "affine.hpp"
#include "divergence.hpp"

class Field {
    const Network& network_;
    Basis basis_;

  public:
    const long dim, widest;
    Gradients gradients;
    Conditioning conditioning;
    std::vector<Hidden> hidden;
    Linear output;
    Affine affine;

    explicit Field(const Task& task)
        : network_(task.network), basis_((network_.time_degree + 1) * VECTORS), dim(network_.dim),
          widest(widest_layer()), conditioning(task, units_before(network_.depth), basis_, gradients),
          hidden(hidden_layers()), output(last().weight, dim, last().inputs, gradients),
          affine(network_, basis_, gradients), bias_(last().bias, gradients),
          divergence_(task, hidden, widest, gradients), d_above_(widest * VECTORS),
          d_below_(d_above_) {}

    Field(const Field&) = delete;  // Its parts refer to each other.

    // With `keep`, `pull_back` may follow.
    template <class Rule = ChainRule>
    void activate(const vec* times, const Jet* z, bool keep, const Rule& rule = {true}) {
        chebyshev(basis_, times, network_.origin, network_.horizon);
        for (Hidden& layer : hidden) layer.apply(z, rule, keep), z = layer.outputs.data();
    }

    void velocity(Jet* out, const Jet* z) {
        output.apply(out, hidden.back().outputs.data());
        for (long i = 0; i < dim * VECTORS; ++i) out[i][0] += bias_[i / VECTORS];
        affine.add(out, z);
    }

    void divergence(Jet* out) {
        divergence_.apply(out);
        affine.add_trace(out);
    }

    // Sets the layers' `d_slopes`, and `out`, unless it is null, to the divergence.
    void pull_back_divergence(const Jet* d_divergence, Jet* out = nullptr) {
        divergence_.pull_back(d_divergence);
        affine.pull_back_trace(d_divergence);
        if (out) divergence_.finish(out), affine.add_trace(out);
    }

    // Sets `d_z` from the velocity's cotangent and the layers' `d_slopes`.
    template <class Rule = ChainRule>
    void pull_back(Jet* d_z, const Jet* d_velocity, const Jet* z, Rule&& rule = {true}) {
        for (long i = 0; i < dim * VECTORS; ++i)
            bias_.pull_back(i / VECTORS, i % VECTORS, d_velocity[i][0]);
        Jet *above = d_above_.data(), *below = d_below_.data();
        output.pull_back(above, d_velocity, hidden.back().outputs.data());
        for (long i = network_.depth - 1; i >= 0; --i, std::swap(above, below)) {
            hidden[i].pull_back(above, rule);
            hidden[i].linear.pull_back(i ? below : d_z, above, i ? hidden[i - 1].outputs.data() : z);
        }
        affine.pull_back(d_z, d_velocity, z);
    }

  private:
    const Layer& last() const { return network_.layers[network_.depth]; }

    long units_before(long layer) const {
        return layer ? units_before(layer - 1) + network_.layers[layer - 1].outputs : 0;
    }

    long widest_layer() const {
        long most = 0;
        for (long i = 0; i <= network_.depth; ++i)
            if (network_.layers[i].outputs > most) most = network_.layers[i].outputs;
        return most;
    }

    std::vector<Hidden> hidden_layers() {
        std::vector<Hidden> layers;
        for (long i = 0; i < network_.depth; ++i)
            layers.emplace_back(network_.layers[i], units_before(i), conditioning, gradients);
        return layers;
    }

    Coefficients bias_;
    Divergence divergence_;
    Units d_above_, d_below_;
};
