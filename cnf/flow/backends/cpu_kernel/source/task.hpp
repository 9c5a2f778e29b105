// What Python hands over. binding.py mirrors these structures, field for field.
#pragma once

#include "simd.hpp"

// A contiguous tensor. `values` is null if the network lacks it, and `gradient` if none is wanted.
struct Parameter {
    const real* values;
    real* gradient;
};

enum class Activation : long { tanh, sigmoid, softplus, silu, gelu, gelu_tanh, sin };

struct Layer {
    Parameter weight, bias;
    long outputs, inputs;
    Activation activation;
    double beta, threshold;  // of softplus
};

// The tensors are those of PerceptronWeights, in cnf/fields/mlp_closed_form.py.
struct Network {
    const Layer* layers;  // `depth` hidden layers, then the output layer
    long dim, depth, with_divergence, gated, time_degree;
    double origin, horizon;  // the start and the length of the interval of the polynomials in time
    Parameter coupling, below, above, time, context, affine, affine_bias, affine_trace;
};

// `couplings` is square, and `error` has one more entry, for the slope at the step's end.
struct Method {
    long stages;
    const double *nodes, *couplings, *weights, *error;
};

// States are (batch, dim + with_divergence, ROWS). Steps count in progress, from 0 to 1.
struct Task {
    Network network;
    Method method;
    long batch, threads, times_differ;
    volatile long cancelled;  // set from another thread; the results are then void
    const real *t0, *t1;  // one each, or one for each sample
    const real* scales;   // (batch, ROWS): states hold their rows divided by these, if any
};
