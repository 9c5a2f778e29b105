// The activations with their derivatives, as in cnf/calculus/elementwise.py but one order further.
#pragma once

#include "functions.hpp"
#include "jets.hpp"
#include "task.hpp"

// The divergence takes one derivative, the jets ORDER more, and the backward pass another.
constexpr int TERMS = ORDER + 3;

template <int COUNT>
struct Derivatives {
    vec of[COUNT];
};
using Series = Derivatives<5>;
using Terms = Derivatives<TERMS>;

// These two take the function's value.
INLINE Series tanh_series(vec h) {
    const vec slope = 1 - h * h, bend = -2 * h * slope;
    return {h, slope, bend, slope * (4 - 6 * slope), bend * (4 - 12 * slope)};
}

INLINE Series sigmoid_series(vec s) {
    const vec slope = s * (1 - s), bend = slope * (1 - 2 * s);
    return {s, slope, bend, slope * (1 - 6 * slope), bend * (1 - 12 * slope)};
}

INLINE Series softplus_series(vec a, real beta, real threshold) {
    const vec x = beta * a, smooth = (x > 0 ? x : vec{}) + log1p(exp(-magnitude(x)));
    const auto [s] = sigmoid_series(logistic(x));
    return {x > threshold ? a : smooth / beta, s[0], beta * s[1], beta * beta * s[2],
            beta * beta * beta * s[3]};
}

INLINE Series sin_series(vec a) {
    const auto [sine, cosine] = sine_and_cosine(a);
    return {sine, cosine, -sine, -cosine, sine};
}

INLINE Series normal_cdf_series(vec a) {
    const vec bell = exp(-a * a / 2), density = bell * real(1 / sqrt(2 * PI));
    const vec second = -a * density, third = -a * second - density;
    return {normal_cdf(a, bell), density, second, third, -a * third - 2 * second};
}

INLINE Series logistic_of_cubic_series(vec a) {
    const real linear = sqrt(8 / PI), cubic = 0.044715 * linear, third = 6 * cubic;
    const vec rate = linear + 3 * cubic * a * a, bend = third * a;
    const auto [s] = sigmoid_series(logistic(a * (linear + cubic * a * a)));
    return {s[0], s[1] * rate, s[2] * rate * rate + s[1] * bend,
            (s[3] * rate * rate + 3 * s[2] * bend) * rate + s[1] * third,
            ((s[4] * rate * rate + 6 * s[3] * bend) * rate + 4 * s[2] * third) * rate +
                3 * s[2] * bend * bend};
}

// The series of a * g(a), by Leibniz's rule.
INLINE Series times_input(vec a, Series g) {
    UNROLLED for (int n = 4; n > 0; --n) g.of[n] = a * g.of[n] + real(n) * g.of[n - 1];
    g.of[0] *= a;
    return g;
}

// Sets each of `terms` to the activation's series at `argument` of its index.
template <class Argument>
__attribute__((flatten)) void expand(const Layer& layer, Terms* terms, long count, Argument argument) {
    const auto set = [=](long i, const Series& series) {
        UNROLLED for (int n = 0; n < TERMS; ++n) terms[i].of[n] = series.of[n];
    };
    const auto by = [&](auto series_at) {
        for (long i = 0; i < count; ++i) set(i, series_at(argument(i)));
    };
    const auto doubled = [&](long i) { return 2 * argument(i); };
    const auto negated = [&](long i) { return -argument(i); };
    const real beta = layer.beta, threshold = layer.threshold;
    switch (layer.activation) {
        case Activation::tanh:
            return for_exponentials(
                count, doubled, [&](long i, Exponential e) { set(i, tanh_series(tanh(e))); }, 40);
        case Activation::sigmoid:
            return for_exponentials(
                count, negated, [&](long i, Exponential e) { set(i, sigmoid_series(logistic(e))); });
        case Activation::silu:
            return for_exponentials(count, negated, [&](long i, Exponential e) {
                set(i, times_input(argument(i), sigmoid_series(logistic(e))));
            });
        case Activation::sin: return by([](vec a) { return sin_series(a); });
        case Activation::gelu: return by([](vec a) { return times_input(a, normal_cdf_series(a)); });
        case Activation::gelu_tanh:
            return by([](vec a) { return times_input(a, logistic_of_cubic_series(a)); });
        case Activation::softplus:
            return by([=](vec a) { return softplus_series(a, beta, threshold); });
    }
}
