// Runge-Kutta steps of one tile, and their exact transposes. Each thread has its own stepper.
#pragma once

#include "field.hpp"
#include "tile.hpp"

// Steps from grid[0] to grid[steps]. Pointers after `before` may be null.
struct Forward {
    long steps;
    const double* grid;
    const real* before;
    real* after;
    real* const* starts;  // receive the state before each step
    const real* slope;    // the slope at `before`, in progress
    real* end_slope;      // receives that at `after`
    real* error;          // receives the last step's error estimate; needs `end_slope`
};

// Turns `cotangent`, in place, from that of the state at grid[steps] to that at grid[0].
struct Backward {
    long steps;
    const double* grid;
    const real* const* starts;
    real* cotangent;
};

class Stepper {
  public:
    Field field;

    Stepper(const Task& task, bool backward)
        : field(task, backward), task_(task), method_(task.method), stages_(method_.stages),
          state_((task.network.dim + task.network.with_divergence) * VECTORS), spare_(state_),
          inputs_(stages_, state_), slopes_(stages_ + 1, state_),
          evaluations_(backward ? stages_ : 1, Evaluation(task.network)) {
        if (backward) cotangent_ = state_, d_inputs_ = inputs_;
    }

    void run(const Tile& tile, const Forward& job) {
        read_context(tile);
        tile.read_state(state_, job.before);
        if (job.slope) tile.read_state(slopes_[0], job.slope);
        double size = 0;
        for (long step = 0; step < job.steps && !task_.cancelled; ++step) {
            if (job.starts) tile.write_state(job.starts[step], spare_ = state_);
            size = job.grid[step + 1] - job.grid[step];
            take_stages(tile, job.grid + step, job.slope && !step, false);
            add_sum(state_, slopes_.data(), method_.weights, 1, stages_, size);
        }
        if (job.end_slope)
            evaluate(slopes_[stages_], evaluations_[0], tile, job.grid[job.steps], state_, true);
        if (job.error) {
            clear(spare_);
            add_sum(spare_, slopes_.data(), method_.error, 1, stages_ + 1, size);
            tile.write_state(job.error, spare_);
        }
        if (job.end_slope) tile.write_state(job.end_slope, slopes_[stages_]);
        if (job.after) tile.write_state(job.after, state_);
    }

    void run(const Tile& tile, const Backward& job) {
        Buffer<vec>& d_context = field.conditioning.d_context;
        for (vec& entry : d_context) entry = vec{};
        read_context(tile);
        tile.read_state(cotangent_, job.cotangent, true);
        for (long step = job.steps - 1; step >= 0 && !task_.cancelled; --step) {
            tile.read_state(state_, job.starts[step]);
            take_stages(tile, job.grid + step, false, true);
            pull_back_stages(tile, job.grid[step + 1] - job.grid[step]);
        }
        tile.write_state(job.cotangent, cotangent_, true);
        if (real* gradient = task_.network.context.gradient)
            tile.write(gradient, d_context.data(), d_context.size() / VECTORS, 1);
    }

  private:
    void read_context(const Tile& tile) {
        Buffer<vec>& context = field.conditioning.context;
        if (const real* values = task_.network.context.values)
            tile.read(context.data(), values, context.size() / VECTORS, 1);
    }

    // With `replay`, each stage's evaluation is kept, and the divergence is left out.
    void take_stages(const Tile& tile, const double* span, bool slope_known, bool replay) {
        const double size = span[1] - span[0];
        for (long i = slope_known; i < stages_; ++i) {
            inputs_[i] = state_;
            add_sum(inputs_[i], slopes_.data(), method_.couplings + i * stages_, 1, i, size);
            const double at = method_.nodes[i] == 1 ? span[1] : span[0] + method_.nodes[i] * size;
            evaluate(slopes_[i], evaluations_[replay ? i : 0], tile, at, inputs_[i], !replay);
        }
    }

    void pull_back_stages(const Tile& tile, double size) {
        for (long i = stages_ - 1; i >= 0; --i) {
            const long later = i + 1;
            clear(spare_);
            add_sum(spare_, &cotangent_, method_.weights + i, 1, 1, size);
            add_sum(spare_, d_inputs_.data() + later, method_.couplings + later * stages_ + i,
                    stages_, stages_ - later, size);
            stretch(spare_, tile);
            field.pull_back(d_inputs_[i].data(), spare_.data(), evaluations_[i], inputs_[i].data());
        }
        const double one = 1;
        add_sum(cotangent_, d_inputs_.data(), &one, 0, stages_, 1);
    }

    void evaluate(Units& slope, Evaluation& own, const Tile& tile, double progress,
                  const Units& state, bool whole) {
        vec times[VECTORS];
        for (int v = 0; v < VECTORS; ++v) times[v] = tile.time(v, progress);
        if (!whole) clear(slope);
        field.apply(slope.data(), own, times, state.data(), whole && task_.network.with_divergence);
        stretch(slope, tile);
    }

    // From a rate in time to one in progress.
    static void stretch(Units& rate, const Tile& tile) {
        for (size_t i = 0; i < rate.size(); ++i) {
            const vec duration = tile.duration(i % VECTORS);
            for_rows<0, ROWS>([&](int r) { rate[i][r] *= duration; });
        }
    }

    // out += size * the sum over j < count of weights[j * stride] * terms[j]
    static void add_sum(Units& out, const Units* terms, const double* weights, long stride,
                        long count, double size) {
        for (long j = 0; j < count; ++j) {
            const real factor = size * weights[j * stride];
            for (size_t i = 0; factor && i < out.size(); ++i)
                add_scaled(out[i], terms[j][i], splat(factor));
        }
    }

    const Task& task_;
    const Method& method_;
    const long stages_;
    Units state_, spare_, cotangent_;
    std::vector<Units> inputs_, slopes_, d_inputs_;
    std::vector<Evaluation> evaluations_;
};
