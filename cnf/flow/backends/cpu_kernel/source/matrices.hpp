// The one matrix product: a matrix of numbers times a matrix of vectors.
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

// Computes N columns, in blocks of M rows whose sums stay in registers.
template <int M, int N>
void multiply_columns(vec* out, Numbers a, const vec* b, Product shape) {
    for (; shape.rows >= M; shape.rows -= M, out += M * shape.width, a.data += M * a.row_stride) {
        vec sums[M][N];
        UNROLLED for (int m = 0; m < M; ++m)
            UNROLLED for (int n = 0; n < N; ++n) sums[m][n] = vec{};
        const real* column = a.data;
        const vec* row = b;
        for (long k = shape.inner; k; --k, column += a.column_stride, row += shape.width) {
            vec factors[N];
            UNROLLED for (int i = 0; i < M * N; ++i) {
                // The shorter side runs fastest, so that its factors can stay in registers too.
                const int m = M < N ? i % M : i / N, n = M < N ? i / M : i % N;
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
    if constexpr (M > 1)
        if (shape.rows) multiply_columns<M - 1, N>(out, a, b, shape);
}

// Twelve sums keep two multipliers busy, and leave four of sixteen registers for the factors.
inline void multiply(vec* out, Numbers a, const vec* b, Product shape) {
    for (long done = 0; done < shape.width;) {
        const long left = shape.width - done, columns = left < 3 ? left : left % 3 && left != 5 ? 4 : 3;
        if (columns == 4) multiply_columns<3, 4>(out + done, a, b + done, shape);
        if (columns == 3) multiply_columns<4, 3>(out + done, a, b + done, shape);
        if (columns == 2) multiply_columns<6, 2>(out + done, a, b + done, shape);
        if (columns == 1) multiply_columns<6, 1>(out + done, a, b + done, shape);
        done += columns;
    }
}
