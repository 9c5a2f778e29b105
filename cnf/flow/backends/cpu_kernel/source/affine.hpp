// The term A(t) z + b(t) of a field, with its trace.
#pragma once

#include "conditioning.hpp"

class Affine {
  public:
    explicit Affine(const Network& network)
        : dim_(network.dim), count_(network.affine.values ? network.time_degree + 1 : 0),
          with_divergence_(network.with_divergence), matrices_(network.affine, count_ * dim_, dim_),
          biases_(network.affine_bias, count_ * dim_), traces_(network.affine_trace, count_),
          terms_(count_ * dim_ * VECTORS) {}

    // Adds to the velocity, and to the divergence that follows it in `rate`.
    void apply(Jet* rate, const Jet* z, const Basis& basis) {
        if (!count_) return;
        matrices_.apply(terms_.data(), z);
        for (long n = 0; n < count_; ++n)
            for (int v = 0; v < VECTORS; ++v) {
                const vec polynomial = basis[n * VECTORS + v];
                for (long axis = 0; axis < dim_; ++axis) {
                    Jet& term = terms_[(n * dim_ + axis) * VECTORS + v];
                    term[0] += biases_[n * dim_ + axis];
                    add_scaled(rate[axis * VECTORS + v], term, polynomial);
                }
                if (with_divergence_) rate[dim_ * VECTORS + v][0] += traces_[n] * polynomial;
            }
    }

    // Adds to `d_z`.
    void pull_back(Jet* d_z, const Jet* d_rate, const Jet* z, const Basis& basis, vec* scratch) {
        if (!count_) return;
        clear(terms_);
        for (long n = 0; n < count_; ++n)
            for (int v = 0; v < VECTORS; ++v) {
                const vec polynomial = basis[n * VECTORS + v];
                for (long axis = 0; axis < dim_; ++axis) {
                    Jet& d_term = terms_[(n * dim_ + axis) * VECTORS + v];
                    add_scaled(d_term, d_rate[axis * VECTORS + v], polynomial);
                    biases_.pull_back(n * dim_ + axis, d_term[0]);
                }
                if (with_divergence_)
                    traces_.pull_back(n, d_rate[dim_ * VECTORS + v][0] * polynomial);
            }
        matrices_.pull_back(d_z, terms_.data(), z, scratch, true);
    }

    void hand_in() {
        matrices_.hand_in();
        biases_.hand_in();
        traces_.hand_in();
    }

  private:
    const long dim_, count_;
    const bool with_divergence_;
    Linear matrices_;
    Coefficients biases_, traces_;
    Units terms_;
};
