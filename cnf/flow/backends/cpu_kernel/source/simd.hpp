// The machine's widest vector. Each lane is one sample, so no code depends on the number of lanes.
#pragma once

#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

using real = REAL;
constexpr bool SINGLE = sizeof(real) == 4;
constexpr int LANES = VECTOR_BYTES / sizeof(real);

using integer = std::conditional_t<SINGLE, unsigned, unsigned long long>;
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef integer bits __attribute__((vector_size(VECTOR_BYTES)));

// Gives each buffer cache lines of its own, since threads that write to the same line crawl.
template <class T>
struct OwnLines {
    using value_type = T;
    static constexpr std::align_val_t LINE{128};

    T* allocate(std::size_t count) { return static_cast<T*>(operator new(count * sizeof(T), LINE)); }
    void deallocate(T* data, std::size_t) { operator delete(data, LINE); }
    bool operator==(OwnLines) const { return true; }
    bool operator!=(OwnLines) const { return false; }
};

template <class T>
using Buffer = std::vector<T, OwnLines<T>>;

INLINE vec splat(real x) { return x - vec{}; }

// Stops the compiler from loading x again for each of its uses.
INLINE vec in_register(vec x) {
#if defined(__x86_64__)
    asm("" : "+v"(x));
#endif
    return x;
}

// NaN passes through.
INLINE vec clamp(vec x, real low, real high) {
    x = splat(low) > x ? splat(low) : x;
    return splat(high) < x ? splat(high) : x;
}

INLINE vec larger(vec a, vec b) { return a > b ? a : b; }

INLINE vec magnitude(vec x) { return (vec)((bits)x << 1 >> 1); }

INLINE real sum_of_lanes(vec x) {
    real total = 0;
    for (int lane = 0; lane < LANES; ++lane) total += x[lane];
    return total;
}

// Interleaves blocks of `SIZE` lanes: the even blocks of a and b, or else the odd ones.
template <int SIZE, int ODD, int... lane>
INLINE vec interleave(vec a, vec b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, ((lane & SIZE ? LANES - SIZE : 0) + lane + ODD * SIZE)...);
#else
    return __builtin_shuffle(a, b, bits{((lane & SIZE ? LANES - SIZE : 0) + lane + ODD * SIZE)...});
#endif
}

template <int SIZE = 1>
INLINE void transpose(vec (&square)[LANES]) {
    constexpr auto lanes = std::make_integer_sequence<int, LANES>();
    UNROLLED for (int i = 0; i < LANES; ++i) {
        if (i & SIZE) continue;
        const vec a = square[i], b = square[i | SIZE];
        square[i] = interleave<SIZE, 0>(a, b, lanes);
        square[i | SIZE] = interleave<SIZE, 1>(a, b, lanes);
    }
    if constexpr (2 * SIZE < LANES) transpose<2 * SIZE>(square);
}
