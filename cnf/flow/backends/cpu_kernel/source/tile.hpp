// Moving a tile's samples between tensors, where the batch is first, and lanes.
#pragma once

#include <string.h>

#include <algorithm>

#include "jets.hpp"
#include "task.hpp"

class Tile {
  public:
    const long first, count;  // of its samples

    Tile(const Task& task, long index)
        : first(index * TILE), count(task.batch - first < TILE ? task.batch - first : TILE),
          units_(task.units), parts_(task.parts), scaled_(task.scales) {
        for (vec& scale : scales_) scale = splat(1);
        if (scaled_) read(scales_, task.scales, 1, CARRIED);
        for (int v = 0; v < VECTORS; ++v) t0_[v] = splat(*task.t0), t1_[v] = splat(*task.t1);
        if (task.times_differ) read(t0_, task.t0, 1), read(t1_, task.t1, 1);
    }

    vec duration(int v) const { return t1_[v] - t0_[v]; }

    // Each half of the span counts from its own end, so both ends are exact.
    vec time(int v, double progress) const {
        if (progress < 0.5) return t0_[v] + real(progress) * duration(v);
        return t1_[v] - real(1 - progress) * duration(v);
    }

    // The natural size of a state's entry i.
    vec scale(long i) const { return scales_[i % (VECTORS * CARRIED)]; }

    // From (batch, units, rows).
    void read(vec* out, const real* tensor, long units, int rows = 1) const {
        for (long i = 0; i < units * rows; ++i)
            gather(out + i / rows * VECTORS * rows + i % rows, rows, tensor + i, units * rows, false);
    }

    // To (batch, units), where each sample has the room of `stride`.
    void write(real* tensor, long stride, const vec* in, long units) const {
        for (long unit = 0; unit < units; unit += LANES)
            for (int sample = 0; sample < count; sample += LANES) {
                const long columns = std::min<long>(LANES, units - unit);
                vec square[LANES] = {};
                for (long i = 0; i < columns; ++i) square[i] = in[(unit + i) * VECTORS + sample / LANES];
                transpose(square);
                real* corner = tensor + (first + sample) * stride + unit;
                for (long i = 0; i < LANES && sample + i < count; ++i)
                    memcpy(corner + i * stride, square + i, columns * sizeof(real));
            }
    }

    void read_state(vec* state, const Part* parts, long save = 0, bool cotangent = false) const {
        for_each_entry(parts, save, [&](long place, const real* entry, long stride) {
            gather(state + place, CARRIED, entry, stride, cotangent);
        });
        rescale(state, cotangent);
    }

    // Leaves `state` in the tensors' units.
    void write_state(const Part* parts, vec* state, long save = 0, bool cotangent = false) const {
        rescale(state, !cotangent);
        for_each_entry(parts, save, [&](long place, real* entry, long stride) {
            entry += first * stride;
            for (int sample = 0; sample < count; ++sample)
                entry[sample * stride] = state[place + sample / LANES * CARRIED][sample % LANES];
        });
    }

  private:
    // Spare lanes repeat the last sample; a cotangent's are zero instead.
    void gather(vec* out, int rows, const real* entry, long stride, bool cotangent) const {
        entry += first * stride;
        const real spare = cotangent ? 0 : entry[(count - 1) * stride];
        for (int sample = 0; sample < TILE; ++sample)
            reinterpret_cast<real*>(out + sample / LANES * rows)[sample % LANES] =
                sample < count ? entry[sample * stride] : spare;
    }

    // With jets, the parts' rows fill each unit's in turn. Otherwise every entry is a unit.
    template <class F>
    void for_each_entry(const Part* parts, long save, F f) const {
        long unit = 0, row = 0;
        for (const Part* part = parts; part < parts + parts_; ++part)
            for (long r = 0; r < part->rows; ++r) {
                real* entries = part->data + save * part->save_stride + r * part->row_stride;
                for (long i = 0; i < part->width; ++i)
                    f((unit + i) * VECTORS * CARRIED + row, entries + i * part->column_stride,
                      part->sample_stride);
                if (++row == CARRIED) row = 0, unit += part->width;
            }
    }

    void rescale(vec* state, bool divide) const {
        for (long i = 0; scaled_ && i < units_ * VECTORS * CARRIED; ++i)
            state[i] = divide ? state[i] / scale(i) : state[i] * scale(i);
    }

    const long units_, parts_;
    const bool scaled_;
    vec t0_[VECTORS], t1_[VECTORS], scales_[VECTORS * CARRIED];
};
