// The trace of the network's Jacobian from its layers' slopes, as in cnf/fields/mlp_closed_form.py.
#pragma once

#include "hidden.hpp"

// Nothing depends on the divergence, so the backward pass computes its factors only as it needs them.
class Divergence {
  public:
    Divergence(const Network& network, std::vector<Hidden>& hidden, long widest)
        : layers_(network.layers), depth_(network.depth), hidden_(hidden),
          partner_(depth_ == 2 ? 1 : depth_ - 2) {
        if (!network.with_divergence) return;
        if (depth_ <= 2) below_.emplace_back(network.coupling, depth_ == 1 ? 1 : width(1), width(0));
        for (long axis = 0; depth_ > 2 && axis < network.dim; ++axis) {
            below_.emplace_back(network.below, width(1), width(0), axis);
            above_.emplace_back(network.above, width(partner_), width(depth_ - 1), axis);
        }
        if (depth_ > 1) inner_ = d_inner_ = Units(width(partner_) * VECTORS);
        if (depth_ > 2) {
            upper_ = inner_;
            d_lower_ = d_other_ = Units(widest * VECTORS);
            lower_.assign(depth_ - 1, d_lower_);
            sloped_.assign(depth_ - 2, d_lower_);
        }
    }

    void apply(Jet* out, const Activity* layers) {
        if (depth_ == 1) return below_[0].apply(out, layers[0].slopes.data());
        if (depth_ == 2) below_[0].apply(inner_.data(), layers[0].slopes.data());
        for (size_t axis = 0; axis < above_.size(); ++axis) add_axis(axis, layers);
        for (int v = 0; v < VECTORS; ++v) {
            Jet sum;
            clear(sum);
            for (size_t i = v; i < inner_.size(); i += VECTORS)
                add_product(sum, layers[partner_].slopes[i], inner_[i]);
            out[v] = sum;
        }
    }

    // Sets each layer's `d_slopes`.
    void pull_back(Units* d_slopes, const Jet* d_out, const Activity* layers, vec* scratch) {
        const Jet* first = layers[0].slopes.data();
        if (depth_ == 1) return below_[0].pull_back(d_slopes[0].data(), d_out, first, scratch);
        pull_back_sum(d_inner_, d_out, layers[partner_].slopes);
        if (depth_ == 2) {
            below_[0].apply(inner_.data(), first);
            below_[0].pull_back(d_slopes[0].data(), d_inner_.data(), first, scratch);
        } else {
            for (long layer = 0; layer < depth_; ++layer) clear(d_slopes[layer]);
            for (size_t axis = 0; axis < above_.size(); ++axis) {
                add_axis(axis, layers);
                pull_back_axis(axis, d_slopes, layers, scratch);
            }
        }
        pull_back_sum(d_slopes[partner_], d_out, inner_);
    }

    void hand_in() {
        for (Linear& linear : below_) linear.hand_in();
        for (Linear& linear : above_) linear.hand_in();
    }

  private:
    long width(long layer) const { return layers_[layer].outputs; }

    // Carries one axis up from the input and down from the output, to meet at the partner layer.
    void add_axis(size_t axis, const Activity* layers) {
        below_[axis].apply(lower_[1].data(), layers[0].slopes.data());
        for (long layer = 1; layer < partner_; ++layer) {
            multiply_units(sloped_[layer], layers[layer].slopes, lower_[layer], layer, false);
            hidden_[layer + 1].linear.apply(lower_[layer + 1].data(), sloped_[layer].data());
        }
        above_[axis].apply(upper_.data(), layers[depth_ - 1].slopes.data());
        multiply_units(inner_, lower_[partner_], upper_, partner_, axis > 0);
    }

    void pull_back_axis(size_t axis, Units* d_slopes, const Activity* layers, vec* scratch) {
        const long last = depth_ - 1;
        pull_back_units(d_other_, d_inner_, lower_[partner_], partner_, false);
        above_[axis].pull_back(d_slopes[last].data(), d_other_.data(), layers[last].slopes.data(),
                               scratch, true);
        pull_back_units(d_lower_, d_inner_, upper_, partner_, false);
        for (long layer = partner_ - 1; layer > 0; --layer) {
            hidden_[layer + 1].linear.pull_back(d_other_.data(), d_lower_.data(),
                                                sloped_[layer].data(), scratch);
            pull_back_units(d_slopes[layer], d_other_, lower_[layer], layer, true);
            pull_back_units(d_lower_, d_other_, layers[layer].slopes, layer, false);
        }
        below_[axis].pull_back(d_slopes[0].data(), d_lower_.data(), layers[0].slopes.data(),
                               scratch, true);
    }

    void multiply_units(Units& out, const Units& a, const Units& b, long layer, bool add) const {
        for (long i = 0; i < width(layer) * VECTORS; ++i) {
            if (!add) clear(out[i]);
            add_product(out[i], a[i], b[i]);
        }
    }

    void pull_back_units(Units& d_a, const Units& d_out, const Units& b, long layer, bool add) const {
        for (long i = 0; i < width(layer) * VECTORS; ++i) {
            if (!add) clear(d_a[i]);
            pull_back_product(d_a[i], d_out[i], b[i]);
        }
    }

    // For the sum over units of a * b.
    static void pull_back_sum(Units& d_a, const Jet* d_out, const Units& b) {
        for (size_t i = 0; i < b.size(); ++i) {
            clear(d_a[i]);
            pull_back_product(d_a[i], d_out[i % VECTORS], b[i]);
        }
    }

    const Layer* layers_;
    const long depth_;
    std::vector<Hidden>& hidden_;
    const long partner_;  // the divergence is the sum of this layer's slopes times `inner_`
    std::vector<Linear> below_, above_;
    Units inner_, d_inner_, upper_, d_lower_, d_other_;
    std::vector<Units> lower_, sloped_;  // by layer: an axis before and after the layer's slopes
};
