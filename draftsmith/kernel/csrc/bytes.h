// Dot products of a group of 8-bit inputs with 8-bit or 4-bit weights, by the best instructions of each processor.
// All ways give the same whole numbers. groups.h has the loops around them.
#pragma once

#include "vectors.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))

constexpr int GROUP = 32;
// One instruction multiplies a quad of four neighbouring bytes, and adds the products.
constexpr int QUADS = GROUP / 4;

// `add_quad_dots` adds to each lane of `sums` the dot product of that lane's four `weights` and four `inputs`.
// The inputs are signed. So are the weights, unless UNSIGNED_WEIGHTS.
#if defined(__AVX512VNNI__)
constexpr bool UNSIGNED_WEIGHTS = true;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr bool UNSIGNED_WEIGHTS = true;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
}
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
// Without VNNI it takes two instructions. The first adds neighbouring products in 16 bits, and saturates.
#define SUMS_BYTES_IN_PAIRS
constexpr bool UNSIGNED_WEIGHTS = false;
#if defined(__AVX512BW__)
static inline Shorts pair_dots(Ints unsigned_bytes, Ints signed_bytes) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
static inline Ints add_pairs(Shorts pairs) {
    return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
#else
static inline Shorts pair_dots(Ints unsigned_bytes, Ints signed_bytes) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
static inline Ints add_pairs(Shorts pairs) {
    return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool UNSIGNED_WEIGHTS = false;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}
#elif defined(__aarch64__)
constexpr bool UNSIGNED_WEIGHTS = false;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    const int16x8_t first = vmull_s8(vget_low_s8((int8x16_t)weights), vget_low_s8((int8x16_t)inputs));
    const int16x8_t second = vmull_high_s8((int8x16_t)weights, (int8x16_t)inputs);
    return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(first, second));
}
#else
constexpr bool UNSIGNED_WEIGHTS = false;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8) {
        // Shifting a signed word to the right extends its sign.
        sums += ((Ints)((Bits)weights << shift) >> 24) * ((Ints)((Bits)inputs << shift) >> 24);
    }
    return sums;
}
#endif

#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__)) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool FAST_GROUPS = true;
#else
constexpr bool FAST_GROUPS = false;
#endif

// What is added to a weight before it is multiplied, to make it unsigned. Four bits are stored so.
template <int BITS>
constexpr int WEIGHT_OFFSET = BITS == 4 ? 8 : (UNSIGNED_WEIGHTS ? 128 : 0);

// Writes the lowest byte of each lane.
static inline void store_bytes(void* bytes, Ints integers) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i low = _mm256_castsi256_si128((__m256i)integers);
    const __m128i shorts = _mm_packs_epi32(low, _mm256_extracti128_si256((__m256i)integers, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(bytes), _mm_packs_epi16(shorts, shorts));
#else
    typedef int8_t LaneBytes __attribute__((vector_size(LANES), aligned(4)));
    *reinterpret_cast<LaneBytes*>(bytes) = __builtin_convertvector(integers, LaneBytes);
#endif
}

// One group of one input row, as weights of BITS bits need it.
template <int BITS>
struct InputGroup {
    int32_t quads[QUADS];
    float scale;         // what the integer 1 is worth
    int32_t correction;  // cancels what WEIGHT_OFFSET adds to a dot product

    // Stores the integers from `first` on, and returns the share of each in the correction.
    Ints store(int first, Ints integers) {
        store_bytes(quads + first / 4, integers);
        return integers * -WEIGHT_OFFSET<BITS>;
    }
};

// The dot products of one input group with the weights of LANES outputs: `start`, `add` each quad, and the `total`.
#if !defined(SUMS_BYTES_IN_PAIRS)
template <int BITS>
struct GroupDots {
    Ints sums;

    ALWAYS_INLINE void start(const InputGroup<BITS>& input) {
        sums = Ints{} + (WEIGHT_OFFSET<BITS> ? input.correction : 0);
    }
    ALWAYS_INLINE void add(Ints weights, const InputGroup<BITS>& input, int quad) {
        sums = add_quad_dots(sums, weights, Ints{} + input.quads[quad]);
    }
    ALWAYS_INLINE Ints total(const InputGroup<BITS>&) const {
        return sums;
    }
};
#else
template <int BITS>
struct GroupDots;

// A whole group fits in 16 bits: QUADS * 2 * 15 * 127 is 30,480.
template <>
struct GroupDots<4> {
    Shorts sums;

    ALWAYS_INLINE void start(const InputGroup<4>&) {
        sums = Shorts{};
    }
    ALWAYS_INLINE void add(Ints weights, const InputGroup<4>& input, int quad) {
        sums += pair_dots(weights, Ints{} + input.quads[quad]);
    }
    ALWAYS_INLINE Ints total(const InputGroup<4>& input) const {
        return add_pairs(sums) + input.correction;
    }
};

// Two products of whole bytes fit in 16 bits only if the unsigned factors are magnitudes: 2 * 127 * 128.
// So an input's sign moves to its weights. Flipping their bits does that on ports that the multiplications leave idle,
// as negating would not. It makes w into -w - 1, so the correction adds back the magnitude of each negative input.
template <>
struct InputGroup<8> {
    int32_t magnitudes[QUADS];
    int32_t flips[QUADS];  // a byte is all ones where the input is negative
    float scale;
    int32_t correction;

    Ints store(int first, Ints integers) {
        const Ints negative = integers < 0;
        store_bytes(magnitudes + first / 4, negative ? -integers : integers);
        store_bytes(flips + first / 4, negative);
        return -integers & negative;
    }
};

template <>
struct GroupDots<8> {
    Ints sums;

    ALWAYS_INLINE void start(const InputGroup<8>& input) {
        sums = Ints{} + input.correction;
    }
    ALWAYS_INLINE void add(Ints weights, const InputGroup<8>& input, int quad) {
        sums += add_pairs(pair_dots(Ints{} + input.magnitudes[quad], weights ^ input.flips[quad]));
    }
    ALWAYS_INLINE Ints total(const InputGroup<8>&) const {
        return sums;
    }
};
#endif
