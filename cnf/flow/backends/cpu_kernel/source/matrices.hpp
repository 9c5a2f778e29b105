// The two products of matrices, each in blocks whose sums stay in registers.
#pragma once

#include "simd.hpp"

struct Numbers {
    const real* data;
    long row_stride, column_stride;
};

// `out` is (rows, width) and `b` is (inner, width). With `add`, the product is added to `out`.
struct Product {
    long rows, inner, width;
    bool add;
};

// Computes N columns, M rows at a time.
template <int M, int N>
void multiply_columns(vec* out, Numbers a, const vec* b, Product shape) {
    for (; shape.rows >= M; shape.rows -= M, out += M * shape.width, a.data += M * a.row_stride) {
        vec sums[M][N];
        UNROLLED for (int m = 0; m < M; ++m)
            UNROLLED for (int n = 0; n < N; ++n) sums[m][n] = vec{};
        const real* column = a.data;
        const vec* row = b;
        for (long k = shape.inner; k; --k, column += a.column_stride, row += shape.width) {
            constexpr bool BY_ROW = M >= N || REGISTERS > 16;
            vec factors[N];
            UNROLLED for (int i = 0; i < M * N; ++i) {
                // With few registers the shorter side runs fastest, so that its factors fit too.
                const int m = BY_ROW ? i / N : i % M, n = BY_ROW ? i % N : i / M;
                if (!m) factors[n] = in_register(row[n]);
                sums[m][n] += column[m * a.row_stride] * factors[n];
            }
        }
        UNROLLED for (int m = 0; m < M; ++m)
            UNROLLED for (int n = 0; n < N; ++n) {
                vec& result = out[m * shape.width + n];
                result = shape.add ? result + sums[m][n] : sums[m][n];
            }
    }
    constexpr int FEWER = M > 4 ? 4 : M > 2 ? 2 : 1;
    if constexpr (M > 1)
        if (shape.rows) multiply_columns<FEWER, N>(out, a, b, shape);
}

// A matrix of numbers times one of vectors. The sums take three quarters of the registers.
inline void multiply(vec* out, Numbers a, const vec* b, Product shape) {
    constexpr bool MANY = REGISTERS > 16;
    for (long done = 0; done < shape.width;) {
        const long left = shape.width - done;
        long columns = left < 3 ? left : left % 3 && left != 5 ? 4 : 3;
        if (MANY) columns = left < 6 ? left : left == 6 ? 3 : left % 4 ? 5 - (left == 7) : 4;
        if constexpr (MANY)
            if (columns == 5) multiply_columns<5, 5>(out + done, a, b + done, shape);
        if (columns == 4) multiply_columns<MANY ? 6 : 3, 4>(out + done, a, b + done, shape);
        if (columns == 3) multiply_columns<MANY ? 8 : 4, 3>(out + done, a, b + done, shape);
        if (columns == 2) multiply_columns<MANY ? 8 : 6, 2>(out + done, a, b + done, shape);
        if (columns == 1) multiply_columns<MANY ? 8 : 6, 1>(out + done, a, b + done, shape);
        done += columns;
    }
}

// Rows of vectors that are `STRIDE` apart, and how far apart their results are.
struct Factor {
    const vec* data;
    long rows, result_stride;
};

// Adds to `out` the sums over `INNER` columns of a[i] * b[j], lane by lane, M by N at a time.
template <int INNER, int STRIDE, int M = 2, int N = 4>
void add_outer_products(vec* out, Factor a, Factor b) {
    const long blocks = b.rows / N;
    for (long i = 0; i + M <= a.rows; i += M)
        for (long j = 0; j < blocks * N; j += N) {
            vec sums[M][N], *corner = out + i * a.result_stride + j * b.result_stride;
            UNROLLED for (int m = 0; m < M; ++m)
                UNROLLED for (int n = 0; n < N; ++n)
                    sums[m][n] = corner[m * a.result_stride + n * b.result_stride];
            _Pragma("GCC unroll 4") for (int k = 0; k < INNER; ++k)
                UNROLLED for (int n = 0; n < N; ++n) {
                    const vec factor = in_register(b.data[(j + n) * STRIDE + k]);
                    UNROLLED for (int m = 0; m < M; ++m)
                        sums[m][n] += a.data[(i + m) * STRIDE + k] * factor;
                }
            UNROLLED for (int m = 0; m < M; ++m)
                UNROLLED for (int n = 0; n < N; ++n)
                    corner[m * a.result_stride + n * b.result_stride] = sums[m][n];
        }
    const long a_done = a.rows / M * M, b_done = blocks * N;
    if constexpr (N > 1)
        add_outer_products<INNER, STRIDE, M, 1>(
            out + b_done * b.result_stride, {a.data, a_done, a.result_stride},
            {b.data + b_done * STRIDE, b.rows - b_done, b.result_stride});
    if constexpr (M > 1)
        add_outer_products<INNER, STRIDE, 1, N>(
            out + a_done * a.result_stride,
            {a.data + a_done * STRIDE, a.rows - a_done, a.result_stride}, b);
}
