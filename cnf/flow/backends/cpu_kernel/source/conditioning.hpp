// How time and context shift and gate the hidden units.
#pragma once

#include "functions.hpp"
#include "linear.hpp"

// Chebyshev polynomial n of the times of vector v is at n * VECTORS + v.
using Basis = Buffer<vec>;

inline void chebyshev(Basis& basis, const vec* times, real origin, real horizon) {
    for (int v = 0; v < VECTORS; ++v) {
        const vec centred = (times[v] - origin) * (2 / horizon) - 1;
        vec term = splat(1), next = centred;
        for (size_t i = v; i < basis.size(); i += VECTORS) {
            basis[i] = term;
            term = std::exchange(next, 2 * centred * next - term);
        }
    }
}

// Its outputs are every hidden unit's shift, then every gate's logit.
class Conditioning {
  public:
    const bool exists, gated;

    Conditioning(const Task& task, long units, const Basis& basis, Gradients& gradients)
        : exists(task.network.time.values || task.network.context.values),
          gated(task.network.gated), given_(task.network.context), basis_(basis), units_(units),
          degree_(task.network.time.values ? task.network.time_degree : 0),
          times_differ_(task.times_differ), time_(task.network.time, gradients),
          context_(given_.values ? (1 + gated) * units * VECTORS : 0),
          d_context_(given_.gradient ? context_.size() : 0) {}

    void read_context(const Tile& tile) {
        if (given_.values) tile.read(context_.data(), given_.values, context_.size() / VECTORS);
        for (vec& entry : d_context_) entry = vec{};
        shared_ = !times_differ_;
        for (size_t i = 0; shared_ && i < context_.size(); ++i)
            shared_ = !memcmp(&context_[i], &context_[i - i % VECTORS], sizeof(vec));
    }

    void write_context_gradient(const Tile& tile) {
        const long size = d_context_.size() / VECTORS;
        if (size) tile.write(given_.gradient, size, d_context_.data(), size);
    }

    // Gives the shifts and the gates of `count` units, starting at unit `first`.
    void evaluate(vec* shifts, vec* gates, long first, long count) const {
        if (shared_) return evaluate<VECTORS>(shifts, gates, first, count);
        evaluate<1>(shifts, gates, first, count);
    }

    INLINE void pull_back(long unit, int v, vec d_shift, vec d_gate, vec gate) {
        pull_back_output(unit, v, d_shift);
        if (gated) pull_back_output(units_ + unit, v, d_gate * gate * (1 - gate / 2));
    }

  private:
    // Each result serves `ALIKE` vectors.
    template <int ALIKE>
    __attribute__((flatten)) void evaluate(vec* shifts, vec* gates, long first, long count) const {
        const auto of = [&](long row, unsigned long i) {
            return output(row + i * ALIKE / VECTORS, i * ALIKE % VECTORS);
        };
        count *= VECTORS / ALIKE;
        for (long i = 0; i < count; ++i) std::fill_n(shifts + i * ALIKE, ALIKE, of(first, i));
        for_exponentials(
            gated ? count : 0, [&](long i) { return -of(units_ + first, i); },
            [&](long i, Exponential e) { std::fill_n(gates + i * ALIKE, ALIKE, 2 * logistic(e)); });
    }

    INLINE vec output(long row, int v) const {
        vec sum = context_.empty() ? vec{} : context_[row * VECTORS + v];
        for (long n = 0; n < degree_; ++n)
            sum += time_[row * degree_ + n] * basis_[(n + 1) * VECTORS + v];
        return sum;
    }

    INLINE void pull_back_output(long row, int v, vec cotangent) {
        if (!d_context_.empty()) d_context_[row * VECTORS + v] += cotangent;
        for (long n = 0; n < degree_; ++n)
            time_.pull_back(row * degree_ + n, v, cotangent * basis_[(n + 1) * VECTORS + v]);
    }

    const Parameter given_;
    const Basis& basis_;
    const long units_, degree_;
    const bool times_differ_;
    bool shared_ = false;  // whether all of a tile's vectors have the same shifts and gates
    Coefficients time_;
    Buffer<vec> context_, d_context_;  // a tile's
};
