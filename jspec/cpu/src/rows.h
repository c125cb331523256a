// What happens to a row of activations before it is multiplied.
#pragma once

#include <cmath>

#include "call.h"
#include "pool.h"
#include "tiles.h"

namespace jspec {

// SwiGLU, an RMS norm and a Hadamard rotation, in that order. Each is optional.
class Transform {
  public:
    explicit Transform(const Call &call)
        : x_(call.inputs[0].as<float>()), norm_(call.inputs[1].as<float>()),
          given_(call.inputs[0].dim(-1)), block_(call.integer("block")),
          gated_(call.integer("gated")), eps_(static_cast<float>(call.real("eps"))) {}

    Size width() const { return gated_ ? given_ / 2 : given_; }

    bool is_zero(Size row) const {
        const float *x = x_ + row * given_;
        if (x[0] != 0) return false;
        Ints found{};
        for (Size i = 0; i < given_; i += LANES) found |= load_some(x + i, given_ - i, 0) != 0;
        return sum_of_lanes(Floats(as_floats(found))) == 0;
    }

    // Returns the row in this thread's memory, followed by zeros to `size` and one vector more.
    float *apply(Size row, Size size) const {
        static thread_local Scratch<float> scratch;
        const Size count = width(), padded = round_up(size, LANES) + LANES;
        const float *x = x_ + row * given_;
        float *y = scratch.reserve(padded);
        Floats squares{};
        for (Size i = 0; i < count; i += LANES) {
            Floats value = load_some(x + i, count - i, 0);
            if (gated_) value = value / (1 + exp(-value)) * load_some(x + count + i, count - i, 0);
            squares = fma(value, value, squares);
            store(y + i, value);
        }
        if (norm_) {
            const float gain = 1 / std::sqrt(sum_of_lanes(squares) / float(count) + eps_);
            for (Size i = 0; i < count; i += LANES)
                store(y + i, load<Floats>(y + i) * gain * load_some(norm_ + i, count - i, 0));
        }
        if (block_ > 1) rotate(y, round_up(count, LANES));
        std::fill(y + count, y + padded, 0.0F);
        return y;
    }

  private:
    // The fast Walsh-Hadamard transform: first inside each vector, and then between vectors.
    void rotate(float *y, Size count) const {
        const float gain = 1 / std::sqrt(float(block_));
        for (Size i = 0; i < count; i += LANES)
            store(y + i, inside<1>(load<Floats>(y + i) * gain, std::make_index_sequence<LANES>()));
        for (Size gap = LANES; gap < block_; gap *= 2) {
            for (Size i = 0; i < count; i += LANES) {
                if (i & gap) continue;
                const auto a = load<Floats>(y + i), b = load<Floats>(y + i + gap);
                store(y + i, a + b);
                store(y + i + gap, a - b);
            }
        }
    }

    template <int GAP, std::size_t... LANE>
    Floats inside(Floats x, std::index_sequence<LANE...> lanes) const {
        if constexpr (GAP < LANES) {
            const Floats signs{(LANE & GAP ? -1.0F : 1.0F)...}, partners{x[LANE ^ GAP]...};
            if (GAP < block_) return inside<2 * GAP>(fma(x, signs, partners), lanes);
        }
        return x;
    }

    const float *x_, *norm_;
    Size given_, block_;
    bool gated_;
    float eps_;
};

inline void transform(const Call &call, Pool &pool) {
    const Transform rows(call);
    const Size width = rows.width(), count = call.outputs[0].size() / width;
    auto *const out = call.outputs[0].as<float>();
    pool.run(count, count * width,
             [&](Size row) { std::copy_n(rows.apply(row, width), width, out + row * width); });
}

inline Group as_they_are(float *x, Size count) {
    Floats sums{};
    for (Size i = 0; i < count; i += LANES) sums += load_some(x + i, count - i, 0);
    return {1, sum_of_lanes(sums)};
}

inline Group round_to_bfloat16(float *x, Size count) {
    for (Size i = 0; i < count; i += LANES)
        store_some(x + i, count - i, Floats(to_bfloat16(load_some(x + i, count - i, 0))));
    return as_they_are(x, count);
}

// Leaves int32 codes in `x`. A NaN or an infinity makes the scale NaN.
template <int LARGEST> Group round_to_integers(float *x, Size count) {
    Floats peaks{}, faults{}, sums{};
    for (Size i = 0; i < count; i += LANES) {
        const Floats value = load_some(x + i, count - i, 0);
        peaks = larger(peaks, larger(value, -value));
        faults += 0 * value;
    }
    const float scale = largest_lane(peaks) / LARGEST + sum_of_lanes(faults);
    for (Size i = 0; i < count; i += LANES) {
        const Floats value = load_some(x + i, count - i, 0) / std::max(scale, 1e-30F);
        const Ints codes = std::isnan(scale) ? Ints{} : rounded(value);
        sums += Floats(as_floats(codes));
        store_some(x + i, count - i, Floats(codes));
    }
    return {scale, sum_of_lanes(sums)};
}

// Writes a row as the words that a format's parts meet. `SHIFT` drops the bits that it lacks.
template <class Format, int SHIFT = 0> void interleave(const float *x, Size steps, float *words) {
    constexpr int PARTS = Format::PARTS, EACH = Format::INPUTS / PARTS, BITS = 32 / EACH;
    if constexpr (EACH == 1) {
        std::memcpy(words, x, steps * PARTS * sizeof(float));
    } else {
        for (Size step = 0; step < steps; ++step, x += Format::INPUTS) {
#pragma GCC unroll 4
            for (int part = 0; part < PARTS; ++part) {
                std::uint32_t word = 0;
#pragma GCC unroll 4
                for (int i = 0; i < EACH; ++i) {
                    const auto code = load<std::uint32_t>(x + part + i * PARTS) >> SHIFT;
                    word |= (code & ((1U << BITS) - 1)) << (i * BITS);
                }
                store(words++, word);
            }
        }
    }
}

} // namespace jspec
