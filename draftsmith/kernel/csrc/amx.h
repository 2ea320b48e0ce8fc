// The inner loops of products on Intel's AMX, which multiplies whole tiles of 16 lines by 64 bytes in one instruction.
//
// It has no float32 products. But a float32 is exactly the sum of three bfloat16 pieces, and AMX adds their products
// in float32. So each piece of an input row is multiplied as a line of its own, and the three results are added.
#pragma once

#include "bytes.h"

#if defined(__AMX_BF16__) && defined(__AVX512BW__) && defined(__linux__)
#define HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

// Whether this process may use AMX. Linux wants to be asked first, and old versions refuse.
static bool request_amx() {
#if defined(HAS_AMX)
    constexpr int REQUEST_PERMISSION = 0x1023;
    constexpr int TILE_DATA = 18;
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

#if defined(HAS_AMX)
constexpr Int AMX_LINES = 16;
// A step covers this many inputs: one tile of lines, times a panel's low and high tile of weights.
constexpr Int STEP_INPUTS = 32;
// The weights of this many steps stay in the first-level cache while all the lines stream past.
constexpr Int HELD_STEPS = 8;
// The weights are prefetched this many steps ahead, if they are read only once.
constexpr Int LOOKAHEAD_STEPS = 4;

struct alignas(CACHE_LINE_BYTES) TileLine {
    uint16_t values[STEP_INPUTS];
};

// Shapes this thread's eight tile registers while it lives: 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
// torch sets other shapes on the same threads, so each product sets them anew.
class TileShapes {
  public:
    explicit TileShapes(Int lines) {
        std::fill_n(widths, 8, sizeof(TileLine));
        std::fill_n(heights, 6, std::min(lines, AMX_LINES));
        std::fill_n(heights + 6, 2, AMX_LINES);
        asm volatile("ldtilecfg %0" : : "m"(*this));
    }
    ~TileShapes() {
        asm volatile("tilerelease");
    }

  private:
    // The 64 bytes that the instruction reads.
    uint8_t palette[16] = {1};
    uint16_t widths[16] = {};
    uint8_t heights[16] = {};
};

// GCC's intrinsics take no template arguments, and do not tell the compiler that they read memory.
template <int TILE>
static ALWAYS_INLINE void load_tile(const void* address, Int stride = sizeof(TileLine)) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(address), "r"(stride), "i"(TILE) : "memory");
}

// The same, for data that must not push the weights out of the first-level cache.
template <int TILE>
static ALWAYS_INLINE void stream_tile(const void* address, Int stride = sizeof(TileLine)) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(address), "r"(stride), "i"(TILE) : "memory");
}

template <int TILE>
static ALWAYS_INLINE void store_tile(void* address, Int stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(address), "r"(stride), "i"(TILE) : "memory");
}

template <int SUMS, int INPUTS, int WEIGHTS>
static ALWAYS_INLINE void add_tile_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(INPUTS), "i"(WEIGHTS));
}

// Cuts an input row into bfloat16 pieces, which are the lines from `PIECES * row` on in `lines` [tiles][steps][AMX_LINES].
// Three pieces hold it exactly, and one rounds it.
template <int PIECES>
static inline void split_row(const float* values, Int steps, Int row, TileLine* lines) {
    TileLine* first_lines[PIECES];
    for (int piece = 0; piece < PIECES; piece++) {
        const Int line = PIECES * row + piece;
        first_lines[piece] = lines + line / AMX_LINES * steps * AMX_LINES + line % AMX_LINES;
    }
    for (Int i = 0; i < steps * STEP_INPUTS; i += LANES) {
        Floats rest = at(values + i);
#pragma GCC unroll 3
        for (int piece = 0; piece < PIECES; piece++) {
            // A bfloat16 is the upper half of a float32. Half of its last place is added, to round to the nearest.
            const Bits upper = ((Bits)rest + (PIECES == 1 ? 0x8000u : 0u)) >> 16;
            uint16_t* halves = first_lines[piece][i / STEP_INPUTS * AMX_LINES].values + i % STEP_INPUTS;
            *reinterpret_cast<HalfShorts*>(halves) = __builtin_convertvector(upper, HalfShorts);
            rest -= (Floats)(upper << 16);
        }
    }
}

// Prefetches a few lines at a time. In one burst, the loads would stall the products behind them.
struct LinePrefetcher {
    const TileLine* ahead;
    Int lines;

    ALWAYS_INLINE void step() {
        for (Int line = 0; line < lines; line++) {
            prefetch(ahead++);
        }
    }
};

// Adds `steps` steps of one tile of lines to `sums` [lines][low or high]. With TWO, the tile at `second` follows it.
template <bool TWO>
static ALWAYS_INLINE void amx_sweep(const TileLine* first, const TileLine* second, const TileLine* weights, Int steps,
                                    LinePrefetcher& prefetcher, Floats* sums) {
    constexpr Int STRIDE = 2 * sizeof(Floats);
    Floats* second_sums = sums + 2 * AMX_LINES;
    load_tile<0>(sums, STRIDE);
    load_tile<1>(sums + 1, STRIDE);
    if constexpr (TWO) {
        load_tile<2>(second_sums, STRIDE);
        load_tile<3>(second_sums + 1, STRIDE);
    }
    for (Int step = 0; step < steps; step++) {
        stream_tile<4>(first + step * AMX_LINES);
        load_tile<6>(weights + 2 * step * AMX_LINES);
        add_tile_product<0, 4, 6>();
        prefetcher.step();
        load_tile<7>(weights + (2 * step + 1) * AMX_LINES);
        add_tile_product<1, 4, 7>();
        if constexpr (TWO) {
            stream_tile<5>(second + step * AMX_LINES);
            add_tile_product<2, 5, 6>();
            add_tile_product<3, 5, 7>();
        }
        prefetcher.step();
    }
    store_tile<0>(sums, STRIDE);
    store_tile<1>(sums + 1, STRIDE);
    if constexpr (TWO) {
        store_tile<2>(second_sums, STRIDE);
        store_tile<3>(second_sums + 1, STRIDE);
    }
}

// `lines` [tiles][steps][AMX_LINES] times `panel` [steps][low or high][AMX_LINES], into `sums` [lines][low or high].
// Each sum takes the steps in their order, so a line's result never depends on the lines beside it.
static void amx_panel(const TileLine* lines, Int tiles, const TileLine* panel, Int steps, Floats* sums) {
    const Int sweeps = divide_up(tiles, 2);
    const Int held_steps = sweeps > 1 ? HELD_STEPS : steps;
    // Several sweeps share the prefetching of the steps that are held next.
    const Int steps_ahead = sweeps > 1 ? HELD_STEPS : LOOKAHEAD_STEPS;
    std::fill_n(sums, 2 * tiles * AMX_LINES, Floats{});
    for (Int step = 0; step < steps; step += held_steps) {
        const Int count = std::min(held_steps, steps - step);
        const TileLine* weights = panel + 2 * step * AMX_LINES;
        LinePrefetcher prefetcher = {weights + 2 * steps_ahead * AMX_LINES, divide_up(AMX_LINES, sweeps)};
        for (Int tile = 0; tile < tiles; tile += 2) {
            const TileLine* first = lines + (tile * steps + step) * AMX_LINES;
            Floats* tile_sums = sums + 2 * tile * AMX_LINES;
            if (tile + 1 < tiles) {
                amx_sweep<true>(first, first + steps * AMX_LINES, weights, count, prefetcher, tile_sums);
            } else {
                amx_sweep<false>(first, nullptr, weights, count, prefetcher, tile_sums);
            }
        }
    }
}
#endif
