// The inner loop of every product, those of attention included.
//
// Weights lie in panels of 16 columns (outputs). A panel is a run of steps, and a step holds a few
// consecutive inputs of each column. So a lane is an output, and it sums its inputs in order,
// whatever the number of rows beside it.
#pragma once

#include <algorithm>
#include <utility>

#include "maths.h"

namespace jspec {

constexpr Size PANEL = 16, TILE_COLUMNS = 2 * PANEL, CACHE_LINE = 64;

// A format says how to read a step: INPUTS weights in BYTES bytes for each column, taken in PARTS
// vectors. Each part meets one 32-bit word of a row, which holds INPUTS / PARTS of its inputs.
template <int STEP_INPUTS, int STEP_BYTES, int STEP_PARTS = STEP_INPUTS> struct Step {
    static constexpr int INPUTS = STEP_INPUTS, BYTES = STEP_BYTES, PARTS = STEP_PARTS;
    static constexpr bool GROUPED = false; // whether a tile scales its groups itself
    static Words add(Words w, Words x, Words sum) {
        return Words(fma(Floats(w), Floats(x), Floats(sum)));
    }
};

inline Words as_floats(Ints x) { return Words(__builtin_convertvector(x, Floats)); }

struct Float32 : Step<1, 4> {
    static Words part(const Byte *from, int /*part*/) { return load<Words>(from); }
};

struct Bfloat16 : Step<2, 4> {
    static Words part(const Byte *from, int part) {
        return part ? load<Words>(from) & 0xffff0000U : load<Words>(from) << 16;
    }
};

struct Int8 : Step<4, 4> {
    static Words part(const Byte *from, int part) {
        return as_floats(Ints(load<Words>(from) << (24 - 8 * part)) >> 24);
    }
};

struct Uint4 : Step<8, 4> {
    static Words part(const Byte *from, int part) {
        return as_floats(Ints((load<Words>(from) >> (4 * part)) & 15U));
    }
};

// Twice the values of FP4 codes: 0, 1, 2, 3, 4, 6, 8 and 12, with the sign in bit 3
template <class Integers> Integers doubled_fp4(Integers codes) {
    const Integers size = codes & 7, negative = codes > 7;
    return ((size + ((size - 4) & (size > 4)) + ((size == 7) & 2)) ^ negative) - negative;
}

struct Fp4 : Step<8, 4> {
    static Words part(const Byte *from, int part) {
        return as_floats(doubled_fp4(Ints((load<Words>(from) >> (4 * part)) & 15U)));
    }
};

// Read as a float16, whose exponent has one more bit, the value is 256 times too small.
struct Float8E4M3 : Step<1, 1> {
    static constexpr float GAIN = 256;
    static Words part(const Byte *from, int /*part*/) {
        return Words(from_float16((widened(from) << 7) & 0xbfff));
    }
};

struct Float8E5M2 : Step<1, 1> {
    static Words part(const Byte *from, int /*part*/) {
        return Words(from_float16(widened(from) << 8));
    }
};

// Against int16 rows. Part `i` holds the inputs `i` and `i + PARTS` of a step.
template <int INPUTS> struct ByShorts : Step<INPUTS, 4, INPUTS / 2> {
    static Words add(Words w, Words x, Words sum) { return Words(add_shorts(w, x, Ints(sum))); }
};

struct Uint4ByShorts : ByShorts<8> {
    static constexpr bool GROUPED = true;
    static Ints total(Ints sum) { return sum; }
    static Words part(const Byte *from, int part) {
        return (load<Words>(from) >> (4 * part)) & 0x000f000fU;
    }
};

struct Fp4ByShorts : Uint4ByShorts {
    static Words part(const Byte *from, int part) {
        return Words(doubled_fp4(Shorts(Uint4ByShorts::part(from, part))));
    }
};

// Against int8 rows, in groups of up to 32.
struct Uint4ByBytes : Step<8, 4, 2> {
    static constexpr bool GROUPED = true;
    static Ints total(Ints sum) { return nibble_total(sum); }
    static Words part(const Byte *from, int part) {
        return (load<Words>(from) >> (4 * part)) & 0x0f0f0f0fU;
    }
    static Words add(Words w, Words x, Words sum) { return Words(add_nibbles(w, x, Ints(sum))); }
};

#if defined(JSPEC_ADDS_BYTES)
struct Int8ByInts : Step<4, 4, 1> {
    static constexpr int OFFSET = BYTE_OFFSET;
    static Words part(const Byte *from, int /*part*/) { return load<Words>(from); }
    static Words add(Words w, Words x, Words sum) { return Words(add_bytes(w, x, Ints(sum))); }
};
#else
struct Int8ByInts : ByShorts<4> {
    static constexpr int OFFSET = 0;
    static Words part(const Byte *from, int part) {
        return Words(Shorts(load<Words>(from) << (part ? 0 : 8)) >> 8);
    }
};
#endif

#if defined(JSPEC_ADDS_BFLOAT16)
struct Bfloat16ByBfloat16 : Step<2, 4, 1> {
    static Words part(const Byte *from, int /*part*/) { return load<Words>(from); }
    static Words add(Words w, Words x, Words sum) { return Words(add_bfloat16(w, x, Floats(sum))); }
};
#else
using Bfloat16ByBfloat16 = Bfloat16;
#endif

// A group of inputs stands for `scale` times its codes, which add up to `sum`.
struct Group {
    float scale = 1, sum = 0;
};

// The scales and zeros of a matrix. A panel has those of its columns for each group in turn.
struct Scaling {
    const Byte *scales;
    const std::int8_t *zeros;
    bool halves; // whether the scales are bfloat16
    Size groups, group_steps;

    Floats scales_at(Size at) const {
        if (!halves) return load<Floats>(scales + 4 * at);
        return Floats(whole_halves(load<Halves>(scales + 2 * at)) << 16);
    }

    // What is added to each code
    Floats offsets_at(Size at) const {
        return zeros ? Floats(as_floats(-whole_bytes(zeros + at))) : Floats{};
    }
};

// Returns a column's total with one more group's sum.
inline Floats with_group(Floats total, Floats sum, Floats offsets, Floats scales, Group row) {
    return fma(fma(offsets, splat(row.sum), sum) * row.scale, scales, total);
}

// A few rows times two panels. Strides count 32-bit words.
struct Tile {
    const Byte *panels[2];
    const float *rows;
    Size row_stride, steps;
    float *sums; // TILE_COLUMNS for each row; integers, if an ungrouped format multiplies those
    Size sum_stride;
    bool adds; // to what `sums` holds
    // What to prefetch, and by how many bytes that moves on for each step of a panel.
    const Byte *ahead;
    Size pace;
    // For a grouped format: the first panel's number, and the rows' groups side by side.
    const Scaling *scaling = nullptr;
    Size panel = 0;
    const Group *groups = nullptr;
    Size group_stride = 0;
};

// PANELS of a tile's panels, from the `first`, as their steps are taken.
template <class Format, int ROWS, int PANELS> struct Pass {
    static constexpr int EACH = PANEL / LANES, VECTORS = PANELS * EACH;
    Words sums[ROWS][VECTORS];
    const float *rows[ROWS];
    const Byte *panels[2], *ahead;
    Size pace, word; // The words count up to 0.

    __attribute__((always_inline)) Pass(const Tile &tile, int first)
        : panels{tile.panels[first], tile.panels[1]}, ahead(tile.ahead), pace(tile.pace),
          word(-tile.steps * Format::PARTS) {
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; ++row)
            rows[row] = opaque(tile.rows + row * tile.row_stride - word);
    }

    __attribute__((always_inline)) void add_until(Size end) {
        for (; word < end; word += Format::PARTS) {
#pragma GCC unroll 4
            for (int part = 0; part < Format::PARTS; ++part) {
                Words weights[VECTORS];
#pragma GCC unroll 8
                for (int v = 0; v < VECTORS; ++v)
                    weights[v] =
                        Format::part(panels[v / EACH] + v % EACH * LANES * Format::BYTES, part);
#pragma GCC unroll 8
                for (int row = 0; row < ROWS; ++row) {
                    const Words x = Words{} + load<std::uint32_t>(rows[row] + word + part);
#pragma GCC unroll 8
                    for (int v = 0; v < VECTORS; ++v)
                        sums[row][v] = in_order(Format::add(weights[v], x, sums[row][v]));
                }
            }
#pragma GCC unroll 2
            for (int i = 0; i < PANELS; ++i, ahead += pace) {
                __builtin_prefetch(ahead);
                panels[i] = opaque(panels[i] + PANEL * Format::BYTES);
            }
        }
    }
};

template <class Format, int ROWS, int PANELS> void multiply_panels(Tile &tile, int first) {
    Pass<Format, ROWS, PANELS> pass(tile, first);
    constexpr int VECTORS = decltype(pass)::VECTORS;
    float *const out = tile.sums + first * PANEL;
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i) {
        const int row = i / VECTORS, v = i % VECTORS;
        const float *const before = out + row * tile.sum_stride + v * LANES;
        pass.sums[row][v] = tile.adds ? load<Words>(before) : Words{};
    }
    pass.add_until(0);
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i) {
        const int row = i / VECTORS, v = i % VECTORS;
        store(out + row * tile.sum_stride + v * LANES, pass.sums[row][v]);
    }
    tile.ahead = pass.ahead;
}

// A 4-bit group is only a few steps, so its sums are scaled without leaving the registers.
template <class Format, int ROWS, int PANELS> void multiply_groups(Tile &tile, int first) {
    Pass<Format, ROWS, PANELS> pass(tile, first);
    constexpr int EACH = decltype(pass)::EACH, VECTORS = decltype(pass)::VECTORS;
    const Scaling scaling = *tile.scaling;
    const Group *groups = tile.groups;
    const Size each_panel = scaling.groups * PANEL;
    float *const out = tile.sums + first * PANEL;
    for (int row = 0; row < ROWS; ++row)
        std::fill_n(out + row * TILE_COLUMNS, PANELS * PANEL, 0.0F);
    for (Size at = (tile.panel + first) * each_panel; pass.word < 0; at += PANEL) {
#pragma GCC unroll 64
        for (int i = 0; i < ROWS * VECTORS; ++i) pass.sums[i / VECTORS][i % VECTORS] = Words{};
        pass.add_until(std::min<Size>(pass.word + scaling.group_steps * Format::PARTS, 0));
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; ++v) {
            const Size own = at + v / EACH * each_panel + v % EACH * LANES;
            const Floats scales = scaling.scales_at(own), offsets = scaling.offsets_at(own);
            const Size next = own + 2 * each_panel; // A prefetch past the end does no harm.
            __builtin_prefetch(scaling.scales + (scaling.halves ? 2 : 4) * next);
            if (scaling.zeros) __builtin_prefetch(scaling.zeros + next);
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; ++row) {
                float *const total = out + row * TILE_COLUMNS + v * LANES;
                const auto sum = Floats(as_floats(Format::total(Ints(pass.sums[row][v]))));
                const Group group = groups[row];
                store(total, with_group(load<Floats>(total), sum, offsets, scales, group));
            }
        }
        groups += tile.group_stride;
    }
    tile.ahead = pass.ahead;
}

template <class Format, int ROWS> void multiply_tile(Tile &tile) {
    constexpr int PANELS = ROWS * TILE_COLUMNS / LANES <= SUM_REGISTERS ? 2 : 1;
#pragma GCC unroll 1
    for (int first = 0; first < 2; first += PANELS) {
        if constexpr (Format::GROUPED) multiply_groups<Format, ROWS, PANELS>(tile, first);
        else multiply_panels<Format, ROWS, PANELS>(tile, first);
    }
}

template <class Format, int... COUNTS>
void multiply_any(Tile &tile, Size rows, std::integer_sequence<int, COUNTS...> /*counts*/) {
    static constexpr void (*BY_ROWS[])(Tile &) = {multiply_tile<Format, COUNTS + 1>...};
    BY_ROWS[rows - 1](tile);
}

template <class Format> void multiply(Tile &tile, Size rows) {
    multiply_any<Format>(tile, rows, std::make_integer_sequence<int, TILE_ROWS>());
}

// Returns where part `index` starts, if `count` rows are cut evenly into the fewest tiles.
constexpr Size tile_start(Size count, Size index) {
    return count * index / ceil_div(count, TILE_ROWS);
}

} // namespace jspec
