// The whole network on one tile: its velocity, then its divergence if the state has a place for it.
#pragma once

#include "affine.hpp"
#include "divergence.hpp"

// What one evaluation leaves for the backward pass.
struct Evaluation {
    Basis basis;
    std::vector<Activity> layers;

    explicit Evaluation(const Network& network) : basis((network.time_degree + 1) * VECTORS) {
        for (long i = 0; i < network.depth; ++i) layers.emplace_back(network.layers[i].outputs);
    }
};

class Field {
  public:
    Conditioning conditioning;

    Field(const Task& task, bool backward)
        : conditioning(task, units_before(task.network, task.network.depth)),
          network_(task.network), depth_(network_.depth), dim_(network_.dim),
          output_(network_.layers[depth_].weight, dim_, network_.layers[depth_].inputs),
          bias_(network_.layers[depth_].bias, dim_), affine_(network_),
          divergence_(network_, hidden_, widest(network_)) {
        for (long i = 0; i < depth_; ++i) {
            hidden_.emplace_back(network_.layers[i], units_before(network_, i));
            if (backward) d_slopes_.emplace_back(network_.layers[i].outputs * VECTORS);
        }
        if (!backward) return;
        d_outputs_ = d_sums_ = Units(widest(network_) * VECTORS);
        scratch_.resize(Linear::scratch_size(widest(network_)));
    }

    Field(const Field&) = delete;  // the divergence refers to the hidden layers

    void apply(Jet* rate, Evaluation& own, const vec* times, const Jet* z, bool with_divergence) {
        chebyshev(own.basis, times, network_.origin, network_.horizon);
        const Jet* in = z;
        for (long i = 0; i < depth_; ++i) {
            hidden_[i].apply(own.layers[i], in, conditioning, own.basis);
            in = own.layers[i].outputs.data();
        }
        output_.apply(rate, in);
        for (long i = 0; i < dim_ * VECTORS; ++i) rate[i][0] += bias_[i / VECTORS];
        if (with_divergence) divergence_.apply(rate + dim_ * VECTORS, own.layers.data());
        affine_.apply(rate, z, own.basis);
    }

    // Sets `d_z`, and adds to the gradients of the parameters and of the context.
    void pull_back(Jet* d_z, const Jet* d_rate, const Evaluation& own, const Jet* z) {
        vec* scratch = scratch_.data();
        if (network_.with_divergence)
            divergence_.pull_back(d_slopes_.data(), d_rate + dim_ * VECTORS, own.layers.data(), scratch);
        for (long i = 0; i < dim_ * VECTORS; ++i) bias_.pull_back(i / VECTORS, d_rate[i][0]);
        output_.pull_back(d_outputs_.data(), d_rate, own.layers.back().outputs.data(), scratch);
        for (long i = depth_ - 1; i >= 0; --i) {
            hidden_[i].pull_back(d_sums_.data(), d_outputs_.data(), d_slopes_[i].data(),
                                 own.layers[i], conditioning, own.basis);
            const Jet* in = i ? own.layers[i - 1].outputs.data() : z;
            hidden_[i].linear.pull_back(i ? d_outputs_.data() : d_z, d_sums_.data(), in, scratch);
        }
        affine_.pull_back(d_z, d_rate, z, own.basis, scratch);
    }

    // Moves this thread's share of the parameters' gradients to the caller's tensors.
    void hand_in() {
        for (Hidden& layer : hidden_) layer.hand_in();
        output_.hand_in();
        bias_.hand_in();
        conditioning.hand_in();
        affine_.hand_in();
        divergence_.hand_in();
    }

  private:
    static long units_before(const Network& network, long layer) {
        return layer ? units_before(network, layer - 1) + network.layers[layer - 1].outputs : 0;
    }

    static long widest(const Network& network) {
        long most = 0;
        for (long i = 0; i <= network.depth; ++i)
            if (network.layers[i].outputs > most) most = network.layers[i].outputs;
        return most;
    }

    const Network& network_;
    const long depth_, dim_;
    std::vector<Hidden> hidden_;
    Linear output_;
    Coefficients bias_;
    Affine affine_;
    Divergence divergence_;
    std::vector<Units> d_slopes_;
    Units d_outputs_, d_sums_;
    Buffer<vec> scratch_;
};
