// Moving a tile's samples between tensors, where the batch is first, and lanes.
#pragma once

#include "jets.hpp"
#include "task.hpp"

class Tile {
  public:
    Tile(const Task& task, long index)
        : first_(index * TILE), count_(task.batch - first_ < TILE ? task.batch - first_ : TILE),
          scaled_(task.scales) {
        if (scaled_) read(scales_->rows, task.scales, 1, ROWS);
        for (int v = 0; v < VECTORS; ++v) t0_[v] = splat(*task.t0), t1_[v] = splat(*task.t1);
        if (task.times_differ) read(t0_, task.t0, 1, 1), read(t1_, task.t1, 1, 1);
    }

    vec duration(int v) const { return t1_[v] - t0_[v]; }

    // Each half of the span counts from its own end, so both ends are exact.
    vec time(int v, double progress) const {
        if (progress < 0.5) return t0_[v] + real(progress) * duration(v);
        return t1_[v] - real(1 - progress) * duration(v);
    }

    // From (batch, units, rows). Spare lanes repeat the last sample; a cotangent's are zero instead.
    void read(vec* out, const real* tensor, long units, int rows, bool cotangent = false) const {
        for (int sample = 0; sample < TILE; ++sample) {
            const bool spare = sample >= count_;
            const real* in = tensor + (first_ + (spare ? count_ - 1 : sample)) * units * rows;
            for (long unit = 0; unit < units; ++unit)
                for (int r = 0; r < rows; ++r, ++in)
                    out[place(sample, unit, rows) + r][sample % LANES] = spare && cotangent ? 0 : *in;
        }
    }

    void write(real* tensor, const vec* in, long units, int rows) const {
        real* out = tensor + first_ * units * rows;
        for (int sample = 0; sample < count_; ++sample)
            for (long unit = 0; unit < units; ++unit)
                for (int r = 0; r < rows; ++r)
                    *out++ = in[place(sample, unit, rows) + r][sample % LANES];
    }

    void read_state(Units& state, const real* tensor, bool cotangent = false) const {
        read(state[0].rows, tensor, state.size() / VECTORS, ROWS, cotangent);
        rescale(state, cotangent);
    }

    // Leaves `state` in the tensor's units.
    void write_state(real* tensor, Units& state, bool cotangent = false) const {
        rescale(state, !cotangent);
        write(tensor, state[0].rows, state.size() / VECTORS, ROWS);
    }

  private:
    static long place(int sample, long unit, int rows) {
        return (unit * VECTORS + sample / LANES) * rows;
    }

    void rescale(Units& state, bool divide) const {
        for (size_t i = 0; scaled_ && i < state.size(); ++i)
            for (int r = FIRST; r < ROWS; ++r) {
                const vec scale = scales_[i % VECTORS][r];
                state[i][r] = divide ? state[i][r] / scale : state[i][r] * scale;
            }
    }

    const long first_, count_;
    const bool scaled_;
    vec t0_[VECTORS], t1_[VECTORS];
    Jet scales_[VECTORS];
};
