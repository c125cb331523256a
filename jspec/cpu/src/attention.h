// RoPE, the write to the cache, and paged attention under a block's mask.
//
// A query's result depends only on the keys that it sees, in the order of its text. Keys that it
// does not see get the weight 0, which changes no sum, wherever in a tree they lie.
#pragma once

#include <cmath>

#include "pages.h"

namespace jspec {

template <class Format> class Attention {
  public:
    explicit Attention(const Call &call)
        : pages_(call.outputs[0], call.inputs[1], call.integer("layers")),
          layer_(*call.inputs[2].as<std::int32_t>()), qkv_(call.inputs[3].as<float>()),
          cos_(call.inputs[4].as<float>()), sin_(call.inputs[5].as<float>()),
          indices_(call.inputs[6].as<std::int32_t>()), lengths_(call.inputs[7].as<std::int32_t>()),
          positions_(call.inputs[8].as<std::int32_t>()), mask_(call.inputs[9].as<Byte>()),
          live_(call.inputs[10].as<Byte>()), sinks_(call.inputs[11].as<float>()),
          out_(call.outputs[1].as<float>()), rows_(call.inputs[6].dim(0)),
          count_(call.inputs[6].dim(1)), dim_(call.integer("dim")),
          queries_(call.outputs[1].dim(-1) / dim_), group_(queries_ / pages_.heads),
          pairs_(call.inputs[4].dim(-1)), block_(mask_ ? call.inputs[9].dim(2) : count_),
          window_(call.integer("window")) {}

    // Every row is stored before any is read, so rows may be consecutive parts of one prompt.
    void run(Pool &pool) const {
        static thread_local Scratch<Size> all_tokens;
        static thread_local Scratch<Task> all_tasks;
        Size *const tokens = all_tokens.reserve(rows_ * count_);
        Task *const tasks = all_tasks.reserve(rows_ * count_ * queries_);
        Size found = 0, planned = 0, work = 0;
        for (Size row = 0; row < rows_; ++row) {
            const Size first = found;
            for (Size token = row * count_; token < (row + 1) * count_; ++token) {
                if (lengths_[row] >= 0 && (!live_ || live_[token])) tokens[found++] = token;
                else std::fill_n(out_ + token * queries_ * dim_, queries_ * dim_, 0.0F);
            }
            const Size each = (found - first) * group_, tiles = ceil_div(each, TILE_ROWS);
            for (Size head = 0; head < pages_.heads; ++head)
                for (Size i = 0; i < tiles; ++i)
                    tasks[planned++] = {tokens + first, head, tile_start(each, i),
                                        tile_start(each, i + 1)};
            work += each * pages_.heads * (lengths_[row] + PAGE) * dim_ / 4;
        }
        const Size entries = found * pages_.heads;
        pool.run(entries, 16 * entries * dim_,
                 [&](Size i) { write(tokens[i % found], i / found); });
        pool.run(planned, work, [&](Size i) { attend(tasks[i]); });
    }

  private:
    using Value = typename Pages<Format>::Value;

    struct Task { // A row's queries for one KV head are numbered token by token.
        const Size *tokens;
        Size head, first, end;
    };

    const float *vector(Size token, Size head) const {
        return qkv_ + (token * (queries_ + 2 * pages_.heads) + head) * dim_;
    }

    // Writes all of the padded channels.
    void rotate(Size token, Size head, float scale, float *y) const {
        const float *x = vector(token, head);
        for (Size i = 0, left = pairs_; left > 0; i += LANES, left -= LANES) {
            const Floats cos = load_some(cos_ + token * pairs_ + i, left, 0);
            const Floats sin = load_some(sin_ + token * pairs_ + i, left, 0);
            const Floats a = load_some(x + i, left, 0), b = load_some(x + pairs_ + i, left, 0);
            store_some(y + i, left, (a * cos - b * sin) * scale);
            store_some(y + pairs_ + i, left, (b * cos + a * sin) * scale);
        }
        for (Size i = 2 * pairs_; i < dim_; ++i) y[i] = x[i] * scale;
        std::fill(y + dim_, y + pages_.channels, 0.0F);
    }

    // An entry that is not finite gets a NaN key and a zero value, so it harms only who sees it.
    void write(Size token, Size head) const {
        static thread_local Scratch<float> scratch;
        const Size row = token / count_, index = indices_[token], channels = pages_.channels;
        if (!pages_.owns(row, index)) return;
        float *const key = scratch.reserve(2 * channels), *const value = key + channels;
        rotate(token, queries_ + head, 1, key);
        std::copy_n(vector(token, queries_ + pages_.heads + head), dim_, value);
        std::fill(value + dim_, value + channels, 0.0F);
        Floats faults{};
        for (Size i = 0; i < 2 * channels; i += LANES) {
            if (sizeof(Value) == 2) store(key + i, to_bfloat16(load<Floats>(key + i)));
            faults += 0 * load<Floats>(key + i);
        }
        if (std::isnan(sum_of_lanes(faults))) {
            std::fill_n(key, channels, NOT_A_NUMBER);
            std::fill_n(value, channels, 0.0F);
        }
        Value *const page = pages_.keys(row, layer_, head, index);
        constexpr int SHIFT = 32 - 8 * sizeof(Value);
        for (Size first = 0; first < channels; first += PANEL) {
            Value *const keys = page + pages_.key_offset(index, first);
            Value *const values = page + pages_.value_offset(index, first);
#pragma GCC unroll 16
            for (Size c = 0; c < PANEL; ++c) {
                keys[pages_.key_offset(0, c)] = load<std::uint32_t>(key + first + c) >> SHIFT;
                values[pages_.key_offset(c, 0)] = load<std::uint32_t>(value + first + c) >> SHIFT;
            }
        }
    }

    Size first_near(Size token) const {
        return window_ ? std::max(positions_[token] - window_ + 1, Size{0}) : 0;
    }

    // The end of the keys that a token may see.
    Size reach(Size token) const {
        const Size inside = mask_ ? block_ : token % count_ + 1;
        return std::min(lengths_[token / count_] + inside, pages_.capacity);
    }

    void attend(const Task &task) const {
        static thread_local Scratch<float> scratch;
        const Size count = task.end - task.first, channels = pages_.channels;
        const Size row = task.tokens[0] / count_;
        Size tokens[TILE_ROWS], heads[TILE_ROWS], start = lengths_[row], end = 0;
        for (Size i = 0; i < count; ++i) {
            tokens[i] = task.tokens[(task.first + i) / group_];
            heads[i] = task.head * group_ + (task.first + i) % group_;
            start = std::min(start, first_near(tokens[i]));
            end = std::max(end, reach(tokens[i]));
        }
        start = std::min(start, end) / PAGE * PAGE;
        const Size stride = round_up(end - start, TILE_COLUMNS) + PANEL;
        float *const queries = scratch.reserve(count * (2 * channels + stride));
        float *const mixed = queries + count * channels, *const scores = mixed + count * channels;
        for (Size i = 0; i < count; ++i)
            rotate(tokens[i], heads[i], 1 / std::sqrt(float(dim_)), queries + i * channels);

        const auto page = [&](Size key) {
            const Value *keys = pages_.keys(row, layer_, task.head, std::min(key, end - 1));
            return reinterpret_cast<const Byte *>(keys);
        };
        const Size key_bytes = PAGE * channels * sizeof(Value), steps = channels / Format::INPUTS;
        for (Size key = start; key < end; key += 2 * PAGE) {
            Tile tile{{page(key), page(key + PAGE)},
                      queries,
                      channels,
                      steps,
                      scores + key - start,
                      stride,
                      false,
                      page(key + 2 * PAGE),
                      CACHE_LINE};
            multiply<Format>(tile, count);
        }
        float totals[TILE_ROWS];
        for (Size i = 0; i < count; ++i)
            totals[i] = weigh(tokens[i], heads[i], start, end, scores + i * stride);
        std::fill_n(mixed, count * channels, 0.0F);
        for (Size key = start; key < end; key += PAGE) {
            const Byte *values = page(key) + key_bytes, *next = page(key + PAGE) + key_bytes;
            for (Size c = 0; c < channels; c += TILE_COLUMNS) {
                const Size at = c * PAGE * sizeof(Value),
                           second = at + PANEL * PAGE * sizeof(Value);
                Tile tile{{values + at, values + second},
                          scores + key - start,
                          stride,
                          PAGE / Format::INPUTS,
                          mixed + c,
                          channels,
                          true,
                          next + at,
                          CACHE_LINE};
                multiply<Format>(tile, count);
            }
        }
        for (Size i = 0; i < count; ++i) {
            float *const out = out_ + (tokens[i] * queries_ + heads[i]) * dim_;
            for (Size c = 0; c < dim_; c += LANES)
                store_some(out + c, dim_ - c, load<Floats>(mixed + i * channels + c) / totals[i]);
        }
    }

    // Turns the scores of the keys from `start` into softmax weights, and returns their total.
    float weigh(Size token, Size head, Size start, Size end, float *scores) const {
        const Size last = reach(token), padded = round_up(end - start, PAGE);
        const Size length = std::min<Size>(lengths_[token / count_], last);
        const Byte *const mask = mask_ ? mask_ + token * block_ : nullptr;
        const Size near = std::min(first_near(token), mask ? length : last);
        const auto sees = [&](Size key) { return mask ? mask[key - length] != 0 : key >= near; };
        std::fill(scores, scores + near - start, -INF);
        std::fill(scores + last - start, scores + padded, -INF);
        Size seen = 0;
        for (Size key = length; key < last; ++key) {
            if (sees(key)) ++seen;
            else scores[key - start] = -INF;
        }
        Floats peaks = splat(-1e30F), sums{};
        for (Size i = 0; i < padded; i += LANES) peaks = larger(peaks, load<Floats>(scores + i));
        const float peak = largest_lane(peaks);
        for (Size i = 0; i < padded; i += LANES)
            store(scores + i, exp(load<Floats>(scores + i) - peak));
        // A weight goes to the lane of its place in the text, which in a tree is not its index.
        for (Size i = 0; i < length - start; i += LANES)
            sums += load_some(scores + i, length - start - i, 0);
        float lanes[LANES];
        store(lanes, sums);
        for (Size key = length, place = positions_[token] + 1 - seen; key < last; ++key)
            if (sees(key)) lanes[place++ & (LANES - 1)] += scores[key - start];
        const float sink = sinks_ ? std::exp(sinks_[head] - peak) : 0;
        return std::max(sum_of_lanes(load<Floats>(lanes)) + sink, 1.0F);
    }

    const Pages<Format> pages_;
    const Size layer_;
    const float *qkv_, *cos_, *sin_;
    const std::int32_t *indices_, *lengths_, *positions_;
    const Byte *mask_, *live_;
    const float *sinks_;
    float *out_;
    const Size rows_, count_, dim_, queries_, group_, pairs_, block_, window_;
};

inline void attention(const Call &call, Pool &pool) {
    if (call.integer("bfloat16")) Attention<Bfloat16>(call).run(pool);
    else Attention<Float32>(call).run(pool);
}

} // namespace jspec
