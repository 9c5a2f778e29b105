// One thread's share of the parameters' gradients: their sum, or with EACH_SAMPLE, each sample's.
#pragma once

#include <deque>

#include "matrices.hpp"
#include "tile.hpp"

// That of a matrix, or of a vector as one column.
class Gradient {
  public:
    Gradient(real* target, long stride, long outputs, long inputs, Buffer<vec>& scratch)
        : target_(target), stride_(stride), outputs_(outputs), inputs_(inputs),
          by_lane_(EACH_SAMPLE || inputs == 1 || (thin() && outputs * inputs <= MOST_BY_LANE)),
          width_(by_lane_ ? inputs * KEPT : (inputs + LANES - 1) / LANES), sums_(outputs * width_),
          scratch_(scratch) {
        const size_t room = by_lane_ ? 0 : width_ * LANES * COLUMNS;
        if (scratch.size() < room) scratch.resize(room);
    }

    INLINE void add(long index, int v, vec cotangent) { sums_[index * KEPT + v % KEPT] += cotangent; }

    // For a use of the matrix on `in`.
    void add(const Jet* d_out, const Jet* in) {
        if (!by_lane_) {
            lanes_to_rows(scratch_.data(), in->rows);
            const Numbers cotangents{reinterpret_cast<const real*>(d_out), COLUMNS * LANES, 1};
            return multiply(sums_.data(), cotangents, scratch_.data(),
                            {outputs_, COLUMNS * LANES, width_, true});
        }
        for (int v = 0; v < KEPT; ++v) {
            Factor few{d_out[v].rows, outputs_, width_}, many{in[v].rows, inputs_, KEPT};
            if (outputs_ > inputs_) std::swap(few, many);
            add_outer_products<COLUMNS / KEPT, COLUMNS>(sums_.data() + v, few, many);
        }
    }

    // Moves the sums to the caller's tensor. The tile, the last to add to them, serves EACH_SAMPLE.
    void hand_in(const Tile* tile) {
        if (EACH_SAMPLE) tile->write(target_, stride_, sums_.data(), outputs_ * inputs_);
        for (long output = 0; !EACH_SAMPLE && output < outputs_; ++output) {
            const vec* row = &sums_[output * width_];
            for (long i = 0; i < inputs_; ++i)
                target_[output * inputs_ + i] +=
                    by_lane_ ? sum_of_lanes(row[i]) : reinterpret_cast<const real*>(row)[i];
        }
        for (vec& sum : sums_) sum = vec{};
    }

  private:
    static constexpr int KEPT = EACH_SAMPLE ? VECTORS : 1;
    static constexpr long MOST_BY_LANE = 1024;

    // A transposed product would waste most of its lanes, or not repay the transposition.
    bool thin() const { return inputs_ < LANES || outputs_ < LANES; }

    // To sum over samples in one product, the lanes must run along the inputs.
    void lanes_to_rows(vec* out, const vec* in) const {
        for (long block = 0; block < width_; ++block)
            for (int column = 0; column < COLUMNS; ++column) {
                vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; ++i) {
                    const long input = block * LANES + i;
                    square[i] = input < inputs_ ? in[input * COLUMNS + column] : vec{};
                }
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; ++i)
                    out[(column * LANES + i) * width_ + block] = square[i];
            }
    }

    real* target_;
    const long stride_, outputs_, inputs_;
    const bool by_lane_;  // whether each entry has a vector of sums, one for each lane
    const long width_;
    Buffer<vec> sums_, &scratch_;
};

class Gradients {
  public:
    // Returns null if none is wanted. `index` chooses among matrices that the parameter stacks.
    Gradient* open(Parameter parameter, long outputs, long inputs, long index = 0) {
        if (!parameter.gradient) return nullptr;
        real* target = parameter.gradient + index * outputs * inputs;
        return &all_.emplace_back(target, parameter.size, outputs, inputs, scratch_);
    }

    void hand_in(const Tile* tile) {
        for (Gradient& gradient : all_) gradient.hand_in(tile);
    }

  private:
    std::deque<Gradient> all_;
    Buffer<vec> scratch_;
};
