// The passes over the vocabulary. `pallas_kernels/xla.py` defines them.
#pragma once

#include <cmath>

#include "call.h"
#include "maths.h"
#include "pool.h"

namespace jspec {

constexpr Size DRAW_BLOCK = 128;

// A value and its id in one number, which orders by value and then by the lower id. NaN is largest.
class Ranked {
  public:
    static std::uint64_t of(float value, Size id) {
        const auto word = bits<std::uint32_t>(std::isnan(value) ? NOT_A_NUMBER : value);
        return std::uint64_t{word & SIGN ? ~word : word | SIGN} << 32 | ~std::uint32_t(id);
    }
    static float value(std::uint64_t rank) {
        const auto word = std::uint32_t(rank >> 32);
        return bits<float>(word & SIGN ? word ^ SIGN : ~word);
    }
    static std::int32_t id(std::uint64_t rank) { return std::int32_t(~rank); }

  private:
    static constexpr std::uint32_t SIGN = 1U << 31;
};

// Puts the `count` largest first, in order.
inline void sort_largest(std::uint64_t *ranks, Size count, Size size) {
    const auto larger = [](std::uint64_t a, std::uint64_t b) { return a > b; };
    std::partial_sort(ranks, ranks + count, ranks + size, larger);
}

// Lists a row's largest values without looking twice at the others.
class Shortlist {
  public:
    // Each peak is the maximum of a column of a chunk, or infinity if that holds a NaN.
    Shortlist(const float *row, Size size)
        : row_(row), size_(size), columns_(ceil_div(size, CHUNK) * LANES) {
        static thread_local Scratch<float> peaks;
        static thread_local Scratch<std::uint64_t> scratch;
        peaks_ = peaks.reserve(columns_);
        ranks = scratch.reserve(std::max(size, columns_));
        for (Size first = 0; first < size; first += CHUNK) {
            Floats peak = splat(-INF);
            for (Size i = first; i < std::min(first + CHUNK, size); i += LANES) {
                const Floats x = load_some(row + i, size - i, -INF);
                peak = larger(peak, x < INF ? x : splat(INF));
            }
            store(peaks_ + first / CHUNK * LANES, peak);
        }
    }

    // Returns a value that at least `count` others reach.
    float floor_of(Size count) const {
        if (count > columns_) return -INF;
        for (Size i = 0; i < columns_; ++i) ranks[i] = Ranked::of(peaks_[i], 0);
        sort_largest(ranks, count, columns_);
        return Ranked::value(ranks[count - 1]);
    }

    // Lists the values that are not below `floor` in `ranks`, and returns how many there are.
    Size gather(float floor) const {
        Size found = 0;
        for (Size column = 0; column < columns_; ++column) {
            if (peaks_[column] < floor) continue;
            const Size first = column / LANES * CHUNK;
            for (Size i = first + column % LANES; i < std::min(first + CHUNK, size_); i += LANES)
                if (!(row_[i] < floor)) ranks[found++] = Ranked::of(row_[i], i);
        }
        return found;
    }

    std::uint64_t *ranks;

  private:
    static constexpr Size CHUNK = 32 * Size{LANES};
    const float *row_;
    const Size size_, columns_;
    float *peaks_;
};

inline void best_of(const Call &call, Pool &pool) {
    const Size size = call.inputs[0].dim(-1), count = call.outputs[0].dim(-1);
    const Size rows = call.inputs[0].size() / size;
    pool.run(rows, rows * size, [&](Size row) {
        const Shortlist list(call.inputs[0].as<float>() + row * size, size);
        sort_largest(list.ranks, count, list.gather(list.floor_of(count)));
        for (Size i = 0; i < count; ++i) {
            call.outputs[0].as<float>()[row * count + i] = Ranked::value(list.ranks[i]);
            call.outputs[1].as<std::int32_t>()[row * count + i] = Ranked::id(list.ranks[i]);
        }
    });
}

// These have the fields of the Python classes of the same names.
struct Filters {
    float sharpness, reach, use_min_p, top_k, use_top_p, top_p;
};
struct Thresholds {
    float best, best_id, cut, total;
};
struct Summary {
    float best, sharpness, cut, scale, only;
};

inline float weight_from(const float *x, Size size, float best, float sharpness, float cut) {
    double total = 0;
    for (Size first = 0; first < size; first += DRAW_BLOCK) {
        Floats sums{}, peaks = splat(-INF);
        const Size end = std::min(first + DRAW_BLOCK, size);
        for (Size i = first; i < end; i += LANES)
            peaks = larger(peaks, load_some(x + i, size - i, -INF));
        if (const float peak = largest_lane(peaks); peak < cut || (peak - best) * sharpness < -87)
            continue;
        for (Size i = first; i < end; i += LANES) {
            const Floats value = load_some(x + i, size - i, -INF);
            sums += value < cut ? Floats{} : exp((value - best) * sharpness);
        }
        total += sum_of_lanes(sums);
    }
    return float(total);
}

// Min-p, top-k and top-p, in that order. Values that tie at a filter's edge all stay.
inline Thresholds threshold_of_row(const float *x, Size size, const Filters &filters) {
    const Shortlist list(x, size);
    const float best = list.floor_of(1), sharpness = filters.sharpness;
    if (!std::isfinite(best)) return {best, 0, -INF, NOT_A_NUMBER};
    sort_largest(list.ranks, 1, list.gather(best));
    const auto best_id = float(Ranked::id(list.ranks[0]));
    float cut = filters.use_min_p > 0 ? best - filters.reach : -INF;
    if (const auto count = Size(filters.top_k)) {
        if (const Size found = list.gather(std::max(cut, list.floor_of(count))); found >= count) {
            sort_largest(list.ranks, count, found);
            cut = Ranked::value(list.ranks[count - 1]);
        }
    }
    const float total = weight_from(x, size, best, sharpness, cut);
    if (filters.use_top_p <= 0) return {best, best_id, cut, total};
    // All that lies below this floor weighs less than what top-p leaves out.
    const float floor = best + std::log((1 - filters.top_p) * total / float(2 * size)) / sharpness;
    const Size found = list.gather(std::max(cut, floor));
    sort_largest(list.ranks, found, found);
    double kept = 0;
    for (Size i = 0; i < found; ++i) {
        const float value = Ranked::value(list.ranks[i]);
        if (i && value < cut && kept >= filters.top_p * total) break;
        kept += std::exp((value - best) * sharpness);
        cut = value;
    }
    return {best, best_id, cut, float(kept)};
}

inline void find_threshold(const Call &call, Pool &pool) {
    const Size size = call.inputs[0].dim(-1), rows = call.inputs[0].size() / size;
    pool.run(rows, rows * size, [&](Size row) {
        const float *x = call.inputs[0].as<float>() + row * size;
        call.outputs[0].as<Thresholds>()[row] =
            threshold_of_row(x, size, call.inputs[1].as<Filters>()[row]);
    });
}

inline void masses(const Call &call, Pool &pool) {
    const Size size = call.inputs[0].dim(-1), rows = call.inputs[0].size() / size;
    const Size blocks = call.outputs[0].dim(-1);
    pool.run(rows, rows * size, [&](Size row) {
        const Summary own = call.inputs[1].as<Summary>()[row];
        float *const out = call.outputs[0].as<float>() + row * blocks;
        for (Size first = 0; first < size; first += DRAW_BLOCK) {
            const float *x = call.inputs[0].as<float>() + row * size + first;
            const Size count = std::min(DRAW_BLOCK, size - first);
            const bool greedy = own.only >= 0;
            out[first / DRAW_BLOCK] =
                greedy ? float(Size(own.only) / DRAW_BLOCK == first / DRAW_BLOCK)
                       : own.scale * weight_from(x, count, own.best, own.sharpness, own.cut);
        }
    });
}

} // namespace jspec
