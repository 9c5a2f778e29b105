// Step size control for one tile, by the rules of solvers/control.py. Its worst sample decides.
#pragma once

#include <math.h>

#include <limits>

#include "tile.hpp"

class Controller {
  public:
    Controller(const Task& task, const Tile& tile, double* failures)
        : steps_(task.steps), tile_(tile), failures_(failures), order_(task.method.order),
          count_(task.units * CARRIED) {}

    // Returns the length of a trial step of Euler's method, or 0 if the start is not finite.
    double probe(const vec* state, const vec* slope) {
        const double distance = measure(state, state, state);
        const bool named = !isfinite(distance) && fail(Failure::not_finite, 0);
        speed_ = measure(slope, state, state);
        if ((!isfinite(speed_) && fail(Failure::not_finite, 0)) || named) return 0;
        const double guess = fmin(distance, speed_) > 1e-5 ? 0.01 * distance / speed_ : 0;
        return size_ = guess > SMALLEST_STEP ? fmin(1, guess) : 1e-4;
    }

    // Sets the first step from the slope's change over the trial step.
    void begin(const vec* state, const vec* change) {
        const double pace = fmax(fmax(speed_, measure(change, state, state) / size_), 1e-15);
        if (isfinite(pace)) size_ = fmin(100 * size_, pow(0.01 / pace, 1 / order_));
    }

    // Returns the end of the next attempt, or `start` if the solve cannot go on.
    double propose(double start) {
        size_ = fmin(size_, steps_.largest);
        const bool stalled = size_ < fmax(4 * (nextafter(start, 2) - start), SMALLEST_STEP);
        const bool exhausted = ++attempts_ > steps_.count;
        // A long trial step may overflow, so NaN is final only in a very short one.
        const bool short_step = size_ < 64 * std::numeric_limits<real>::epsilon() * start;
        if ((stalled || exhausted || short_step) && rejected_ && fail(Failure::not_finite, start))
            return start;
        if (!stalled && !exhausted) return start + size_ * (1 + 1e-9) >= 1 ? 1 : start + size_;
        fail(stalled ? Failure::underflow : Failure::too_many_steps, start);
        return start;
    }

    bool accept(double size, const vec* error, const vec* before, const vec* after) {
        const double ratio = measure(error, before, after);
        const double growth = 0.9 * pow(fmax(ratio, 1e-15), -1 / order_);
        size_ = size * fmin(rejected_ ? 1 : 10, fmax(0.2, growth));
        rejected_ = ratio > 1;
        return !rejected_;
    }

    // A state that has overflowed has an infinite tolerance, so its steps are all accepted.
    void require_finite(const vec* state) {
        if (!isfinite(measure(state, state, state))) fail(Failure::not_finite, 1);
    }

  private:
    static constexpr double SMALLEST_STEP = 1e-30;

    // Returns the worst sample's root mean square in units of the tolerance. NaN becomes infinity.
    double measure(const vec* values, const vec* before, const vec* after) {
        for (int v = 0; v < VECTORS; ++v) squares_[v] = residues_[v] = vec{};
        for (long i = 0; i < count_ * VECTORS; ++i) {
            const vec size = larger(magnitude(before[i]), magnitude(after[i]));
            const vec tolerance = real(steps_.rtol) * size + real(steps_.atol) * tile_.scale(i);
            const vec ratio = values[i] / tolerance;
            squares_[i / CARRIED % VECTORS] += ratio * ratio;
            residues_[i / CARRIED % VECTORS] += 0 * ratio;
        }
        worst_ = 0;
        for (int sample = 0; sample < tile_.count; ++sample) worst_ = fmax(worst_, measured(sample));
        return worst_;
    }

    double measured(int sample) const {
        const double size = sqrt(squares_[sample / LANES][sample % LANES] / count_);
        return isnan(size) ? INFINITY : size;
    }

    // Marks the samples that were to blame in the last measure, and says whether there are any.
    bool fail(Failure failure, double progress) {
        bool any = false;
        for (int sample = 0; sample < tile_.count; ++sample) {
            const bool finite = residues_[sample / LANES][sample % LANES] == 0;
            const bool easy = measured(sample) < fmin(worst_, 2) / 2;
            if (failure == Failure::not_finite ? finite : easy) continue;
            double* record = failures_ + 2 * (tile_.first + sample);
            record[0] = int(failure), record[1] = progress, any = true;
        }
        return any;
    }

    const Steps& steps_;
    const Tile& tile_;
    double* failures_;
    const double order_;
    const long count_;
    double size_ = 0, speed_ = 0, worst_ = 0;
    long attempts_ = 0;
    bool rejected_ = false;
    vec squares_[VECTORS], residues_[VECTORS];  // The latter are NaN where a value was not finite.
};
