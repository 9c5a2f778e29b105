// Runge-Kutta steps of one tile, and their exact transposes. Each thread has its own stepper.
#pragma once

#include "control.hpp"

template <class System>
class Stepper {
  public:
    System system;

    explicit Stepper(const Task& task)
        : system(task), task_(task), method_(task.method), steps_(task.steps),
          stages_(method_.stages), size_(task.units * VECTORS * CARRIED), state_(size_), spare_(size_),
          inputs_((stages_ + 1) * size_), slopes_(inputs_), weights_(stages_ + 1) {}

    void forward(long index, const Job& job) {
        const Tile tile(task_, index);
        const Trail trail = trail_of(index, job);
        const bool adaptive = !steps_.grid;
        Controller controller(task_, tile, job.failures);
        system.read_inputs(tile);
        tile.read_state(state_.data(), job.before);
        if (adaptive && !choose_first_step(tile, controller)) return;
        bool slope_known = adaptive;
        Step step{0, 0, 0};
        while ((adaptive ? step.start < 1 : step.index < steps_.count) && !task_.cancelled) {
            step.end = adaptive ? controller.propose(step.start) : steps_.grid[step.index + 1];
            if (adaptive && step.end == step.start) return;
            const bool recorded = step.index < job.capacity;
            vec* inputs = recorded ? trail.stages + step.index * stages_ * size_ : inputs_.data();
            const vec* after = inputs + stages_ * size_;
            const bool end_slope = adaptive || needs_end_slope(step);
            take_stages(tile, step, inputs, slope_known, end_slope);
            if (adaptive) {
                combine(spare_.data(), nullptr, slopes_.data(), method_.error, 1, stages_ + 1,
                        step.size());
                if (!controller.accept(step.size(), spare_.data(), inputs, after)) continue;
            }
            for_each_save(step, [&](long save, double fraction) {
                const long count = dense_weights(fraction);
                combine(spare_.data(), inputs, slopes_.data(), weights_.data(), 1, count, step.size());
                tile.write_state(job.saved, spare_.data(), save);
            });
            std::copy_n(after, size_, state_.data());
            if ((slope_known = end_slope)) std::copy_n(&slopes_[stages_ * size_], size_, slopes_.data());
            if (recorded) trail.grid[step.index] = step.start, trail.grid[step.index + 1] = step.end;
            step = {step.index + 1, step.end, step.end};
        }
        if (adaptive) controller.require_finite(state_.data());
        if (job.counts) *trail.count = step.index;
        tile.write_state(job.after, state_.data());
    }

    // Here `inputs_` are the cotangents of the stages' inputs, and `slopes_` those of their slopes.
    void backward(long index, const Job& job) {
        const Tile tile(task_, index);
        const Trail trail = trail_of(index, job);
        vec* d_after = &inputs_[stages_ * size_];
        system.read_inputs(tile);
        tile.read_state(d_after, job.after, 0, true);
        for (long n = *trail.count - 1; n >= 0 && !task_.cancelled; --n) {
            const Step step{n, trail.grid[n], trail.grid[n + 1]};
            const vec* inputs = trail.stages + n * stages_ * size_;
            const bool saved = pull_back_saves(tile, step, job);
            if (needs_end_slope(step)) {
                pull_back_stage(inputs_.data(), &slopes_[stages_ * size_], tile, step, stages_, inputs);
                add(d_after, inputs_.data(), 1);
            }
            for (long i = stages_ - 1; i >= 0; --i) {
                combine(spare_.data(), saved ? &slopes_[i * size_] : nullptr, &inputs_[(i + 1) * size_],
                        method_.couplings + (i + 1) * stages_ + i, stages_, stages_ - i, step.size());
                pull_back_stage(&inputs_[i * size_], spare_.data(), tile, step, i, inputs);
            }
            for (long i = 0; i < stages_; ++i) add(d_after, &inputs_[i * size_], 1);
            if (saved) add(d_after, state_.data(), 1);
        }
        tile.write_state(job.before, d_after, 0, true);
        system.field.conditioning.write_context_gradient(tile);
        if (EACH_SAMPLE) system.field.gradients.hand_in(&tile);
    }

  private:
    struct Step {
        long index;
        double start, end;

        double size() const { return end - start; }
    };

    struct Trail {
        long* count;
        double* grid;
        vec* stages;
    };

    Trail trail_of(long tile, const Job& job) const {
        if (!job.counts) return {};
        const long own = tile - job.first;
        return {job.counts + own, job.grids + own * (job.capacity + 1),
                job.stages + own * (job.capacity * stages_ + 1) * size_};
    }

    // Also leaves the first slope.
    bool choose_first_step(const Tile& tile, Controller& controller) {
        vec *slope = slopes_.data(), *ahead = slope + size_;
        evaluate(slope, tile, 0, state_.data());
        const double probe = controller.probe(state_.data(), slope), one = 1;
        if (!probe) return false;
        combine(spare_.data(), state_.data(), slope, &one, 1, 1, probe);
        evaluate(ahead, tile, probe, spare_.data());
        add(ahead, slope, -1);
        controller.begin(state_.data(), ahead);
        return true;
    }

    // Fills `inputs` from `state_`. The last of them is the state after the step.
    void take_stages(const Tile& tile, Step step, vec* inputs, bool slope_known, bool end_slope) {
        for (long i = 0; i <= stages_; ++i) {
            vec* input = inputs + i * size_;
            const double* couplings = method_.couplings + i * stages_;
            combine(input, state_.data(), slopes_.data(), couplings, 1, i, step.size());
            if (i ? i < stages_ || end_slope : !slope_known)
                evaluate(&slopes_[i * size_], tile, node(step, i), input);
        }
    }

    double node(Step step, long stage) const {
        return method_.nodes[stage] == 1 ? step.end : step.start + method_.nodes[stage] * step.size();
    }

    void evaluate(vec* slope, const Tile& tile, double progress, const vec* state) {
        set_times(tile, progress);
        system.apply(slope, times_, state);
        stretch(slope, tile);
    }

    // A system leaves the integrals' cotangents in `d_input` at zero, as no rate depends on them.
    void pull_back_stage(vec* d_input, vec* d_slope, const Tile& tile, Step step, long stage,
                         const vec* inputs) {
        set_times(tile, node(step, stage));
        stretch(d_slope, tile);
        system.pull_back(d_input, d_slope, times_, inputs + stage * size_);
    }

    void set_times(const Tile& tile, double progress) {
        for (int v = 0; v < VECTORS; ++v) times_[v] = tile.time(v, progress);
    }

    // From a rate in time to one in progress.
    void stretch(vec* rate, const Tile& tile) const {
        for (long i = 0, count = size_ / CARRIED; i < count; ++i, rate += CARRIED) {
            const vec duration = tile.duration(i % VECTORS);
            for_rows<0, CARRIED>([&](int r) { rate[r] *= duration; });
        }
    }

    // How far into the step a saved state is, or a negative number if it is in another.
    double fraction_of(long save, Step step) const {
        const double at = steps_.save_at[save], start = steps_.grid ? step.index : step.start;
        const double end = steps_.grid ? step.index + 1 : step.end;
        return (at > start || !step.index) && at <= end ? (at - start) / (end - start) : -1;
    }

    template <class F>
    void for_each_save(Step step, F f) {
        for (long save = 0; save < steps_.saves; ++save)
            if (const double fraction = fraction_of(save, step); fraction >= 0) f(save, fraction);
    }

    bool needs_end_slope(Step step) const {
        for (long save = 0; method_.error && save < steps_.saves; ++save)
            if (const double fraction = fraction_of(save, step); 0 < fraction && fraction < 1)
                return true;
        return false;
    }

    // Sets the slopes' `weights_` in the interpolant, and returns how many there are.
    long dense_weights(double fraction) {
        if (fraction == 1) std::copy_n(method_.couplings + stages_ * stages_, stages_, weights_.data());
        if (fraction == 0 || fraction == 1) return fraction ? stages_ : 0;
        for (long i = 0; i <= stages_; ++i) {
            weights_[i] = 0;
            for (long power = method_.degree - 1; power >= 0; --power)
                weights_[i] = (weights_[i] + method_.dense[power * (stages_ + 1) + i]) * fraction;
        }
        return stages_ + bool(method_.error);
    }

    // If the step saved any states, leaves what they owe to its start in `state_`, and to its slopes.
    bool pull_back_saves(const Tile& tile, Step step, const Job& job) {
        bool any = false;
        for_each_save(step, [&](long save, double fraction) {
            if (!std::exchange(any, true))
                for (auto* buffer : {&state_, &slopes_})
                    std::fill(buffer->begin(), buffer->end(), vec{});
            tile.read_state(spare_.data(), job.saved, save, true);
            add(state_.data(), spare_.data(), 1);
            for (long i = 0, count = dense_weights(fraction); i < count; ++i)
                add(&slopes_[i * size_], spare_.data(), step.size() * weights_[i]);
        });
        return any;
    }

    // out = start, if any, + size * the sum over j < count of weights[j * stride] * state j of `terms`
    void combine(vec* out, const vec* start, const vec* terms, const double* weights, long stride,
                 long count, double size) const {
        start ? std::copy_n(start, size_, out) : std::fill_n(out, size_, vec{});
        for (long j = 0; j < count; ++j) add(out, terms + j * size_, size * weights[j * stride]);
    }

    void add(vec* out, const vec* term, real factor) const {
        for (long i = 0, count = factor ? size_ : 0; i < count; ++i) out[i] += factor * term[i];
    }

    const Task& task_;
    const Method& method_;
    const Steps& steps_;
    const long stages_, size_;  // `size_` counts a state's vectors
    Buffer<vec> state_, spare_, inputs_, slopes_;
    Buffer<double> weights_;
    vec times_[VECTORS];
};
