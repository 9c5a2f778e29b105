// Jets of a vector of samples, as in cnf/calculus, and the transposes of their rules.
#pragma once

#include "simd.hpp"

enum class Curvature { none, sum, each, pairs };

constexpr Curvature FRAME = Curvature::CURVATURE;
constexpr int FIRSTS = DIRECTIONS;
constexpr int SECONDS = FRAME == Curvature::none ? 0
                        : FRAME == Curvature::sum ? 1
                        : FRAME == Curvature::each ? FIRSTS
                                                   : FIRSTS * (FIRSTS + 1) / 2;
constexpr int ORDER = SECONDS ? 2 : FIRSTS ? 1 : 0;

enum class Kind { density, laplacian, training_pass, score, hessian };
constexpr Kind KIND = Kind::SYSTEM;

// Only the system in laplacian.hpp has rows of third derivatives, and it has their rule.
constexpr int FIRST = 1, SECOND = FIRST + FIRSTS, THIRD = SECOND + SECONDS;
constexpr int ROWS = KIND == Kind::laplacian ? THIRD + FIRSTS : THIRD;

// The rows of each unit of a state. All systems but the first make their jets anew each time.
constexpr int CARRIED = KIND == Kind::density ? ROWS : KIND == Kind::laplacian ? FIRSTS + 2 : 1;

// A tile is the samples that go through a solve together. With few rows it takes several vectors,
// so that each weight that is loaded serves enough products.
constexpr int VECTORS = ROWS < 3 && !NARROW ? 4 / ROWS : 1;
constexpr int TILE = VECTORS * LANES, COLUMNS = VECTORS * ROWS;

// The value, then the first derivatives, then the second ones.
struct Jet {
    vec rows[ROWS];

    INLINE vec& operator[](int row) { return rows[row]; }
    INLINE const vec& operator[](int row) const { return rows[row]; }
};

// A layer's units for one tile: unit u's jets are at u * VECTORS and after.
using Units = Buffer<Jet>;

// Calls f(p, i, j) for each product of rows i and j that belongs to second derivative p.
template <class F>
INLINE void for_each_pair(F f) {
    if constexpr (FRAME == Curvature::pairs) {
        for (int i = FIRST, p = 0; i < SECOND; ++i)
            for (int j = i; j < SECOND; ++j) f(p++, i, j);
    } else if constexpr (SECONDS > 0) {
        _Pragma("GCC unroll 8") for (int k = 0; k < FIRSTS; ++k)
            f(FRAME == Curvature::sum ? 0 : k, FIRST + k, FIRST + k);
    }
}

template <int FROM, int TO, class F>
INLINE void for_rows(F f) {
    _Pragma("GCC unroll 10") for (int row = FROM; row < TO; ++row) f(row);
}

// For each second derivative, the sum of its products of a's and b's first ones.
struct Products {
    vec of[SECONDS + 1] = {};

    INLINE Products(const Jet& a, const Jet& b) {
        for_each_pair([&](int p, int i, int j) { of[p] += a[i] * b[j]; });
    }
};

// out = g(u), given g and its derivatives at u's value. `out` may be u.
INLINE void chain(Jet& out, const Jet& u, const Products& squares, const vec* g) {
    out[0] = g[0];
    for_rows<FIRST, SECOND>([&](int r) { out[r] = g[1] * u[r]; });
    for_rows<SECOND, THIRD>([&](int r) { out[r] = g[1] * u[r] + g[2] * squares.of[r - SECOND]; });
}

// Adds what the cotangent `d_out` of that chain owes to u's derivatives and to each of g.
INLINE void pull_back_chain(Jet& __restrict d_u, vec* __restrict d_g, const Jet& d_out,
                            const Jet& u, const Products& squares, const vec* g) {
    d_g[0] += d_out[0];
    for_rows<FIRST, THIRD>([&](int r) {
        d_u[r] += g[1] * d_out[r];
        d_g[1] += d_out[r] * u[r];
    });
    for_rows<SECOND, THIRD>([&](int r) { d_g[2] += d_out[r] * squares.of[r - SECOND]; });
    for_each_pair([&](int p, int i, int j) {
        const vec d_square = g[2] * d_out[SECOND + p];
        d_u[i] += d_square * u[j];
        d_u[j] += d_square * u[i];
    });
}

// out += a * b
INLINE void add_product(Jet& __restrict out, const Jet& a, const Jet& b) {
    const Products forth(a, b), back(b, a);
    out[0] += a[0] * b[0];
    for_rows<FIRST, SECOND>([&](int r) { out[r] += a[0] * b[r] + a[r] * b[0]; });
    for_rows<SECOND, THIRD>([&](int r) {
        out[r] += a[0] * b[r] + a[r] * b[0] + (forth.of[r - SECOND] + back.of[r - SECOND]);
    });
}

// Adds what the cotangent `d_out` of a * b owes to a.
INLINE void pull_back_product(Jet& __restrict d_a, const Jet& d_out, const Jet& b) {
    vec d_value = d_out[0] * b[0];
    for_rows<FIRST, THIRD>([&](int r) {
        d_value += d_out[r] * b[r];
        d_a[r] += d_out[r] * b[0];
    });
    d_a[0] += d_value;
    for_each_pair([&](int p, int i, int j) {
        d_a[i] += d_out[SECOND + p] * b[j];
        d_a[j] += d_out[SECOND + p] * b[i];
    });
}

// out += factor * a, for a factor that has no derivatives.
INLINE void add_scaled(Jet& __restrict out, const Jet& a, vec factor) {
    for_rows<0, ROWS>([&](int r) { out[r] += factor * a[r]; });
}

INLINE void clear(Jet& jet) {
    for_rows<0, ROWS>([&](int r) { jet[r] = vec{}; });
}

inline void clear(Units& units) {
    for (Jet& jet : units) clear(jet);
}
