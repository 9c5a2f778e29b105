// Elementary functions of whole vectors, to the rounding of `real`.
#pragma once

#include <math.h>

#include "simd.hpp"

constexpr int MANTISSA_BITS = SINGLE ? 23 : 52, EXPONENT_BIAS = SINGLE ? 127 : 1023;
// Adding this rounds to a whole number, which then stands in the lowest bits.
constexpr real ROUNDER = 3 * real(integer(1) << (MANTISSA_BITS - 1));
constexpr long double LOG_2 = 0.693147180559945309417232L, PI = 3.141592653589793238462643L;

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// The sum of x^k / (FIRST + k * STRIDE)!, up to LAST!.
template <int FIRST, int LAST, int STRIDE = 1>
INLINE vec factorial_series(vec x) {
    constexpr real coefficient = inverse_factorial(FIRST);
    if constexpr (FIRST >= LAST) return splat(coefficient);
    else return coefficient + x * factorial_series<FIRST + STRIDE, LAST, STRIDE>(x);
}

// x = whole * period + rest. The period's leading bits multiply `whole` without rounding.
struct Reduced {
    bits whole;
    vec rest;

    INLINE Reduced(vec x, long double period) {
        const real leading = real(long(period * 1024)) / 1024, trailing = period - leading;
        const vec rounded = x * real(1 / period) + ROUNDER, count = rounded - ROUNDER;
        whole = (bits)rounded;
        rest = x - count * leading - count * trailing;
    }
};

// exp(x) = power * (1 + excess). Beyond the range of `real`, the power is zero or infinite.
struct Exponential {
    static constexpr real LEAST = -EXPONENT_BIAS * LOG_2, MOST = (EXPONENT_BIAS + 1) * LOG_2;
    vec power, excess;

    // Leaves the rest of x in `excess`, for `finish`.
    INLINE void begin(vec x, real most = MOST) {
        const Reduced r(clamp(x, LEAST, most), LOG_2);
        power = (vec)((r.whole + EXPONENT_BIAS) << MANTISSA_BITS), excess = r.rest;
    }

    INLINE void finish() { excess *= factorial_series<1, SINGLE ? 7 : 13>(excess); }

    INLINE vec value() const { return power * (1 + excess); }
};

INLINE vec exp(vec x) {
    Exponential e;
    e.begin(x), e.finish();
    return e.value();
}

// Calls use(i, the exponential of exponent(i)). Each operation waits for the one before, and a
// processor overlaps the turns of three short loops far better than those of a long one.
template <class Exponent, class Use>
INLINE void for_exponentials(long count, Exponent exponent, Use use, real most = Exponential::MOST) {
    constexpr long GROUP = 32;
    Exponential group[GROUP];
    for (long first = 0; first < count; first += GROUP) {
        const long size = count - first < GROUP ? count - first : GROUP;
        for (long i = 0; i < size; ++i) group[i].begin(exponent(first + i), most);
        for (long i = 0; i < size; ++i) group[i].finish();
        for (long i = 0; i < size; ++i) use(first + i, group[i]);
    }
}

// Of x, from exp(-x).
INLINE vec logistic(Exponential e) { return 1 / (1 + e.value()); }

INLINE vec logistic(vec x) { return 1 / (1 + exp(-x)); }

// Of x, from a finite exp(2x). Taking 1 from that first keeps small results accurate.
INLINE vec tanh(Exponential e) {
    const vec grown = e.power * e.excess + (e.power - 1);
    return grown / (grown + 2);
}

// For x in [0, 1], as 2 artanh(x / (2 + x)).
INLINE vec log1p(vec x) {
    const vec s = x / (2 + x), square = s * s;
    vec series{};
    UNROLLED for (int k = SINGLE ? 7 : 16; k >= 0; --k) series = series * square + real(2) / (2 * k + 1);
    return s * series;
}

INLINE std::pair<vec, vec> sine_and_cosine(vec x) {
    const Reduced r(x, PI);
    const vec rest = clamp(r.rest, -2, 2), square = -rest * rest;
    const bits sign = r.whole << (8 * sizeof(real) - 1);
    const vec sine = rest * factorial_series<1, SINGLE ? 13 : 21, 2>(square);
    const vec cosine = factorial_series<0, SINGLE ? 14 : 22, 2>(square);
    return {(vec)((bits)sine ^ sign), (vec)((bits)cosine ^ sign)};
}

// `bell` is exp(-x^2 / 2).
INLINE vec normal_cdf(vec x, vec bell) {
    if constexpr (SINGLE) {  // Abramowitz and Stegun's 26.2.17, within 7.5e-8
        const vec t = 1 / (1 + real(0.2316419) * magnitude(x));
        vec series{};
        UNROLLED for (double b : {1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530})
            series = (series + real(b / sqrt(2 * PI))) * t;
        return x < 0 ? bell * series : 1 - bell * series;
    }
    for (int lane = 0; lane < LANES; ++lane) x[lane] = erfc(-x[lane] * sqrt(0.5)) / 2;
    return x;
}
