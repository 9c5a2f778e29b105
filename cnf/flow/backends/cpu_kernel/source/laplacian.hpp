// The ODE of density.hpp for a Laplacian, with the network's jets taken along the axes of z.
//
// A deep network's divergence takes a pass for each axis. Here the first derivatives hold it
// instead, and its Laplacian needs only the third derivatives d_i (M : D^2), where the metric M is
// the sum of the outer products of the state's first derivatives. A tile is one vector.
#pragma once

#include "density.hpp"

// As for_each_pair, but in both orders, by axis, and with the pair's row.
template <class F>
INLINE void for_each_entry_of_square(F f) {
    int row = SECOND;
    _Pragma("GCC unroll 3") for (int i = 0; i < FIRSTS; ++i)
        _Pragma("GCC unroll 3") for (int j = i; j < FIRSTS; ++j, ++row) {
            f(row, i, j);
            if (i != j) f(row, j, i);
        }
}

// The chain rule with rows of third derivatives.
struct ThirdOrderRule {
    static constexpr int AXES = FIRSTS + !FIRSTS;
    vec metric[AXES][AXES], d_metric[AXES][AXES];

    // For a jet u: M Du, Du' M Du and M : D^2 u.
    struct Contractions {
        vec pushed[AXES] = {}, square = {}, bend = {};

        INLINE Contractions(const ThirdOrderRule& rule, const Jet& u) {
            for_each_entry_of_square([&](int row, int i, int j) {
                pushed[i] += rule.metric[i][j] * u[FIRST + j];
                bend += rule.metric[i][j] * u[row];
            });
            for_rows<0, FIRSTS>([&](int i) { square += pushed[i] * u[FIRST + i]; });
        }
    };

    INLINE void apply(Jet& out, Jet&, const Jet& u, const vec* g) const {
        const Contractions c(*this, u);
        const vec along = g[2] * c.bend + g[3] * c.square;
        vec turned[AXES] = {};
        for_each_entry_of_square([&](int row, int i, int j) { turned[i] += u[row] * c.pushed[j]; });
        for_rows<THIRD, ROWS>([&](int r) {
            out[r] = g[1] * u[r] + 2 * g[2] * turned[r - THIRD] + along * u[FIRST + r - THIRD];
        });
        chain(out, u, Products(u, u), g);
    }

    INLINE void pull_back(Jet& d_u, vec* d_g, const Jet& d_out, const Jet&, const Jet& u, const vec* g) {
        pull_back_chain(d_u, d_g, d_out, u, Products(u, u), g);
        const Contractions c(*this, u);
        const vec *d_third = d_out.rows + THIRD, along = g[2] * c.bend + g[3] * c.square;
        vec d_along{}, turned[AXES] = {}, d_pushed[AXES];
        for_each_entry_of_square([&](int row, int i, int j) { turned[j] += d_third[i] * u[row]; });
        for_rows<0, FIRSTS>([&](int i) { d_along += d_third[i] * u[FIRST + i]; });
        const vec d_bend = g[2] * d_along, d_square = g[3] * d_along;
        d_g[2] += d_along * c.bend, d_g[3] += d_along * c.square;
        for_rows<0, ROWS - THIRD>([&](int i) {
            d_u[THIRD + i] += g[1] * d_third[i];
            d_u[FIRST + i] += along * d_third[i] + d_square * c.pushed[i];
            d_g[1] += d_third[i] * u[THIRD + i];
            d_g[2] += 2 * turned[i] * c.pushed[i];
            d_pushed[i] = 2 * g[2] * turned[i] + d_square * u[FIRST + i];
        });
        for_each_entry_of_square([&](int row, int i, int j) {
            d_u[row] += 2 * g[2] * d_third[i] * c.pushed[j] + d_bend * metric[i][j];
            d_u[FIRST + j] += d_pushed[i] * metric[i][j];
            d_metric[i][j] += d_pushed[i] * u[FIRST + j] + d_bend * u[row];
        });
    }
};

class Laplacian {
  public:
    Field field;

    explicit Laplacian(const Task& task) : field(task), z_(DIM), f_(DIM), d_z_(DIM), d_f_(DIM) {
        for (int axis = 0; axis < DIM; ++axis) z_[axis][FIRST + axis] = splat(1);
    }

    void read_inputs(const Tile& tile) { field.conditioning.read_context(tile); }

    void apply(vec* rate, const vec* times, const vec* state) {
        evaluate(times, state, false);
        std::fill_n(rate, (DIM + 1) * CARRIED, vec{});
        vec* change = rate + DIM * CARRIED;
        for (int i = 0; i < DIM; ++i) {
            vec* own = rate + i * CARRIED;
            own[0] = f_[i][0];
            change[0] += f_[i][FIRST + i], change[LAST] += f_[i][THIRD + i];
            for_each_entry_of_square([&](int row, int j, int k) {
                own[LAST] += rule_.metric[j][k] * f_[i][row];
            });
        }
        for_each_slope([&](int unit, int axis, int i, int row) {
            for (int r = 1; r < CARRIED; ++r)
                rate[unit * CARRIED + r] += f_[i][row] * state[axis * CARRIED + r];
        });
    }

    void pull_back(vec* d_state, const vec* d_rate, const vec* times, const vec* state) {
        evaluate(times, state, true);
        std::fill_n(d_state, DIM * CARRIED, vec{});
        clear(d_f_);
        const vec* d_change = d_rate + DIM * CARRIED;
        for (int i = 0; i < DIM; ++i) {
            const vec* d_own = d_rate + i * CARRIED;
            d_f_[i][0] = d_own[0], d_f_[i][FIRST + i] = d_change[0], d_f_[i][THIRD + i] = d_change[LAST];
            for_each_entry_of_square([&](int row, int j, int k) {
                d_f_[i][row] += d_own[LAST] * rule_.metric[j][k];
                rule_.d_metric[j][k] += d_own[LAST] * f_[i][row];
            });
        }
        for_each_slope([&](int unit, int axis, int i, int row) {
            for (int r = 1; r < CARRIED; ++r) {
                d_f_[i][row] += d_rate[unit * CARRIED + r] * state[axis * CARRIED + r];
                d_state[axis * CARRIED + r] += d_rate[unit * CARRIED + r] * f_[i][row];
            }
        });
        field.pull_back(d_z_.data(), d_f_.data(), z_.data(), rule_);
        for (int i = 0; i < DIM; ++i) d_state[i * CARRIED] = d_z_[i][0];
        for_each_entry_of_square([&](int, int i, int j) {
            const vec d_metric = rule_.d_metric[i][j] + rule_.d_metric[j][i];
            for (int r = 1; r < LAST; ++r) d_state[i * CARRIED + r] += d_metric * state[j * CARRIED + r];
        });
    }

  private:
    static constexpr int DIM = FIRSTS, LAST = CARRIED - 1;

    void evaluate(const vec* times, const vec* state, bool keep) {
        for (int i = 0; i < DIM; ++i) z_[i][0] = state[i * CARRIED];
        for_each_entry_of_square([&](int, int i, int j) {
            vec sum{};
            for (int r = 1; r < LAST; ++r) sum += state[i * CARRIED + r] * state[j * CARRIED + r];
            rule_.metric[i][j] = sum, rule_.d_metric[i][j] = vec{};
        });
        field.activate(times, z_.data(), keep, rule_);
        field.velocity(f_.data(), z_.data());
    }

    // Calls f(unit, axis, i, row) for each f_[i][row] that adds to a unit's rate's slope along an axis.
    template <class F>
    static void for_each_slope(F f) {
        for_each_entry_of_square([&](int row, int i, int axis) {
            f(i, axis, i, FIRST + axis);
            f(DIM, axis, i, row);
        });
    }

    ThirdOrderRule rule_;
    Units z_, f_, d_z_, d_f_;
};
