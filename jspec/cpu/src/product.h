// Rows times a packed matrix, or times the matrices of their experts.
#pragma once

#include "rows.h"

namespace jspec {

// How one kind of weight is multiplied by one type of row.
struct Method {
    int inputs, bytes, parts; // of a step
    Group (*round)(float *, Size);
    void (*interleave)(const float *, Size, float *);
    void (*multiply)(Tile &, Size);
    bool grouped, integers = false;
    int offset = 0; // that the instructions add to each weight
    float gain = 1; // that they divide it by
};

template <class Format, int SHIFT = 0> Method method(Group (*round)(float *, Size)) {
    constexpr int INPUTS = Format::INPUTS, BYTES = Format::BYTES, PARTS = Format::PARTS;
    return {INPUTS,           BYTES,          PARTS, round, interleave<Format, SHIFT>,
            multiply<Format>, Format::GROUPED};
}

// The values are those of `CODES` and `ROW_TYPES` in `ops.py`.
enum class Codes : Byte { FLOAT32, BFLOAT16, INT8, UINT4, E4M3, E5M2, FP4 };
enum class RowType : Byte { FLOAT32, BFLOAT16, INT8, INT16 };

inline Method choose_method(Codes codes, RowType rows) {
    if (rows == RowType::INT16) {
        const auto round = round_to_integers<32767>;
        return codes == Codes::FP4 ? method<Fp4ByShorts>(round) : method<Uint4ByShorts>(round);
    }
    if (rows == RowType::INT8) {
        if (codes == Codes::UINT4) return method<Uint4ByBytes>(round_to_integers<127>);
        Method chosen = method<Int8ByInts>(round_to_integers<127>);
        chosen.integers = true;
        chosen.offset = Int8ByInts::OFFSET;
        return chosen;
    }
    const auto round = rows == RowType::BFLOAT16 ? round_to_bfloat16 : as_they_are;
    switch (codes) {
    case Codes::FLOAT32: return method<Float32>(round);
    case Codes::BFLOAT16: return method<Bfloat16ByBfloat16, 16>(round);
    case Codes::INT8: return method<Int8>(round);
    case Codes::UINT4: return method<Uint4>(round);
    case Codes::FP4: return method<Fp4>(round);
    case Codes::E5M2: return method<Float8E5M2>(round);
    case Codes::E4M3: break;
    }
    Method chosen = method<Float8E4M3>(round);
    chosen.gain = Float8E4M3::GAIN;
    return chosen;
}

class Product {
  public:
    explicit Product(const Call &call)
        : transform_(call),
          method_(choose_method(Codes(call.integer("codes")), RowType(call.integer("rows")))),
          codes_(call.inputs[2].as<Byte>()), residual_(call.inputs[5].as<float>()),
          sizes_(call.inputs[6].as<std::int32_t>()), out_(call.outputs[0].as<float>()),
          experts_(sizes_ ? call.inputs[6].size() : 1), outputs_(call.outputs[0].dim(-1)),
          count_(call.outputs[0].size() / outputs_), panels_(call.inputs[2].dim(-2)),
          steps_(ceil_div(transform_.width(), method_.inputs)),
          group_steps_(ceil_div(call.integer("group_size"), method_.inputs)),
          groups_(ceil_div(steps_, group_steps_)),
          // An odd number of cache lines keeps a tile's rows in different sets of the cache.
          stride_(round_up(steps_ * method_.parts, 32) + 16), scaling_{
                                                                  call.inputs[3].as<Byte>(),
                                                                  call.inputs[4].as<std::int8_t>(),
                                                                  call.integer("halves") != 0,
                                                                  groups_, group_steps_} {}

    void run(Pool &pool) {
        static thread_local Scratch<float> words;
        static thread_local Scratch<Group> groups;
        static thread_local Scratch<Size> live;
        static thread_local Scratch<Run> runs;
        live_ = live.reserve(count_);
        Run *const own = runs.reserve(experts_);
        const Size busy = find_runs(own), rows = busy ? own[busy - 1].end : 0, tiles = panels_ / 2;
        live_count_ = rows;
        words_ = words.reserve(rows * stride_);
        row_groups_ = groups.reserve(rows * groups_);
        pool.run(rows, 2 * rows * transform_.width(), [&](Size row) { prepare(row); });
        pool.run(busy * tiles, rows * tiles * steps_ * 8,
                 [&](Size task) { multiply_columns(own[task / tiles], task % tiles); });
    }

  private:
    struct Run { // of the live rows, for one expert
        Size expert, first, end;
    };

    // Padding comes as rows of zeros, and costs nothing. Returns how many experts have rows.
    Size find_runs(Run *runs) const {
        Size row = 0, found = 0, busy = 0;
        for (Size expert = 0; expert < experts_; ++expert) {
            const Size first = found,
                       end = sizes_ ? std::min(row + sizes_[expert], count_) : count_;
            for (; row < end; ++row) {
                if (transform_.is_zero(row)) skip(row);
                else live_[found++] = row;
            }
            if (found > first) runs[busy++] = {expert, first, found};
        }
        for (; row < count_; ++row) skip(row);
        return busy;
    }

    void skip(Size row) const {
        if (residual_) std::copy_n(residual_ + row * outputs_, outputs_, out_ + row * outputs_);
        else std::fill_n(out_ + row * outputs_, outputs_, 0.0F);
    }

    void prepare(Size row) const {
        const Size width = steps_ * method_.inputs, size = group_steps_ * method_.inputs;
        float *x = transform_.apply(live_[row], width);
        for (Size group = 0; group < groups_; ++group) {
            const Size count = std::min(size, width - group * size);
            row_groups_[group * live_count_ + row] = method_.round(x + group * size, count);
        }
        method_.interleave(x, steps_, words_ + row * stride_);
    }

    // The next two panels are prefetched at an even pace, so memory is busy during all the passes.
    void multiply_columns(const Run &run, Size index) const {
        const Size panel = run.expert * panels_ + 2 * index, step_bytes = PANEL * method_.bytes;
        const Size count = run.end - run.first, passes = ceil_div(count, TILE_ROWS);
        const Byte *const first = codes_ + panel * steps_ * step_bytes;
        alignas(64) float sums[TILE_ROWS][TILE_COLUMNS], totals[TILE_ROWS][TILE_COLUMNS];
        Tile tile{{},    nullptr, stride_, 0,         sums[0], TILE_COLUMNS,
                  false, first,   0,       &scaling_, panel};
        const bool scaled = scaling_.scales && !method_.grouped;
        if (2 * index + 2 < panels_) {
            tile.ahead = first + 2 * steps_ * step_bytes;
            tile.pace = step_bytes / passes;
        }
        for (Size pass = 0; pass < passes; ++pass) {
            const Size top = run.first + tile_start(count, pass);
            const Size rows = run.first + tile_start(count, pass + 1) - top;
            tile.groups = row_groups_ + top;
            tile.group_stride = live_count_;
            for (Size group = 0; group < (method_.grouped ? 1 : groups_); ++group) {
                const Size step = group * group_steps_;
                tile.panels[0] = first + step * step_bytes;
                tile.panels[1] = tile.panels[0] + steps_ * step_bytes;
                tile.rows = words_ + top * stride_ + step * method_.parts;
                tile.steps = method_.grouped ? steps_ : std::min(group_steps_, steps_ - step);
                method_.multiply(tile, rows);
                if (scaled) add_group(panel, group, top, rows, sums, totals);
            }
            for (Size row = 0; row < rows; ++row)
                write(live_[top + row], index * TILE_COLUMNS, scaled ? totals[row] : sums[row]);
        }
    }

    void add_group(Size panel, Size group, Size top, Size rows, const float sums[][TILE_COLUMNS],
                   float totals[][TILE_COLUMNS]) const {
        for (Size column = 0; column < TILE_COLUMNS; column += LANES) {
            const Size at = ((panel + column / PANEL) * groups_ + group) * PANEL + column % PANEL;
            const Floats scales = scaling_.scales_at(at) * method_.gain,
                         offsets = scaling_.offsets_at(at);
            for (Size row = 0; row < rows; ++row) {
                const Group own = row_groups_[group * live_count_ + top + row];
                auto sum = load<Floats>(sums[row] + column);
                if (method_.integers)
                    sum = Floats(as_floats(Ints(sum) - method_.offset * std::int32_t(own.sum)));
                const Floats before = group ? load<Floats>(totals[row] + column) : Floats{};
                store(totals[row] + column, with_group(before, sum, offsets, scales, own));
            }
        }
    }

    void write(Size row, Size first, const float *values) const {
        for (Size i = first; i < std::min(first + TILE_COLUMNS, outputs_); i += LANES) {
            auto value = load<Floats>(values + i - first);
            if (residual_) value += load_some(residual_ + row * outputs_ + i, outputs_ - i, 0);
            store_some(out_ + row * outputs_ + i, outputs_ - i, value);
        }
    }

    const Transform transform_;
    const Method method_;
    const Byte *codes_;
    const float *residual_;
    const std::int32_t *sizes_;
    float *out_;
    const Size experts_, outputs_, count_, panels_, steps_, group_steps_, groups_, stride_;
    const Scaling scaling_;
    Size *live_ = nullptr, live_count_ = 0;
    float *words_ = nullptr;
    Group *row_groups_ = nullptr;
};

inline void product(const Call &call, Pool &pool) { Product(call).run(pool); }

} // namespace jspec
