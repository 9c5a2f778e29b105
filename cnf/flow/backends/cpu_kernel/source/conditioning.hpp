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
    Buffer<vec> context, d_context;  // a tile's, laid out like Units

    Conditioning(const Task& task, long units)
        : exists(task.network.time.values || task.network.context.values),
          gated(task.network.gated),
          context(task.network.context.values ? (1 + gated) * units * VECTORS : 0),
          d_context(task.network.context.gradient ? context.size() : 0), units_(units),
          degree_(task.network.time.values ? task.network.time_degree : 0),
          shared_(context.empty() && !task.times_differ),
          time_(task.network.time, (1 + gated) * units * degree_) {}

    // Gives the shifts and the gates of `count` units, starting at unit `first`.
    void evaluate(vec* shifts, vec* gates, long first, long count, const Basis& basis) const {
        for (long unit = 0; unit < count; ++unit) {
            vec shift{}, gate = splat(1);
            UNROLLED for (int v = 0; v < VECTORS; ++v) {
                if (!v || !shared_) {
                    shift = output(first + unit, v, basis);
                    if (gated) gate = 2 * logistic(output(units_ + first + unit, v, basis));
                }
                shifts[unit * VECTORS + v] = shift;
                gates[unit * VECTORS + v] = gate;
            }
        }
    }

    INLINE void pull_back(long unit, int v, const Basis& basis, vec d_shift, vec d_gate, vec gate) {
        pull_back_output(unit, v, basis, d_shift);
        if (gated) pull_back_output(units_ + unit, v, basis, d_gate * gate * (1 - gate / 2));
    }

    void hand_in() { time_.hand_in(); }

  private:
    INLINE vec output(long row, int v, const Basis& basis) const {
        vec sum = context.empty() ? vec{} : context[row * VECTORS + v];
        for (long n = 0; n < degree_; ++n)
            sum += time_[row * degree_ + n] * basis[(n + 1) * VECTORS + v];
        return sum;
    }

    INLINE void pull_back_output(long row, int v, const Basis& basis, vec cotangent) {
        if (!d_context.empty()) d_context[row * VECTORS + v] += cotangent;
        for (long n = 0; n < degree_; ++n)
            time_.pull_back(row * degree_ + n, cotangent * basis[(n + 1) * VECTORS + v]);
    }

    const long units_, degree_;
    const bool shared_;  // whether all samples have the same shifts and gates
    Coefficients time_;
};
