// The cache as the kernels lay it out, so that both products of attention are tiles.
//
// For each KV head, a page holds one panel of keys, whose columns are its 16 tokens, and then the
// panels of the values, whose columns are channels. Channels are padded to whole tiles.
#pragma once

#include <type_traits>

#include "call.h"
#include "pool.h"
#include "tiles.h"

namespace jspec {

constexpr Size PAGE = PANEL;

template <class Format> class Pages {
  public:
    static constexpr Size STEP = Format::INPUTS;
    using Value = std::conditional_t<STEP == 1, std::uint32_t, std::uint16_t>;

    Pages(const Buffer &pages, const Buffer &tables, Size layers)
        : heads(pages.dim(2) / 2), channels(pages.dim(3)), capacity(tables.dim(1) * PAGE),
          values_(pages.as<Value>()), tables_(tables.as<std::int32_t>()), layers_(layers) {}

    // Page 0 belongs to no row, and is never written.
    bool owns(Size row, Size token) const {
        return token >= 0 && token < capacity && tables_[(row * capacity + token) / PAGE] > 0;
    }

    // Returns the keys of one head, in the page that holds a row's token. Its values follow.
    Value *keys(Size row, Size layer, Size head, Size token) const {
        const Size page = tables_[(row * capacity + token) / PAGE] * layers_ + layer;
        return values_ + (page * heads + head) * 2 * PAGE * channels;
    }

    static Size key_offset(Size token, Size channel) {
        return (channel / STEP * PANEL + token % PAGE) * STEP + channel % STEP;
    }

    Size value_offset(Size token, Size channel) const {
        const Size panel = channels / PANEL + channel / PANEL;
        return panel * PANEL * PAGE + key_offset(channel, token % PAGE);
    }

    const Size heads, channels, capacity;

  private:
    Value *values_;
    const std::int32_t *tables_;
    Size layers_;
};

// Copies entries towards the start of their rows, in order. Any other move is left out.
template <class Format> void move_entries(const Call &call, Pool &pool) {
    const Size layers = call.integer("layers"), count = call.inputs[2].dim(1);
    const Pages<Format> pages(call.outputs[0], call.inputs[1], layers);
    const auto *sources = call.inputs[2].as<std::int32_t>();
    const auto *targets = call.inputs[3].as<std::int32_t>();
    const Size tasks = call.inputs[2].dim(0) * layers;
    pool.run(tasks, 4 * tasks * pages.heads * pages.channels, [&](Size task) {
        const Size row = task / layers, layer = task % layers;
        for (Size i = row * count; i < (row + 1) * count; ++i) {
            const Size from = sources[i], to = targets[i];
            if (from <= to || !pages.owns(row, from) || !pages.owns(row, to)) continue;
            for (Size head = 0; head < pages.heads; ++head) {
                const auto *source = pages.keys(row, layer, head, from);
                auto *target = pages.keys(row, layer, head, to);
                for (Size c = 0; c < pages.channels; ++c) {
                    target[pages.key_offset(to, c)] = source[pages.key_offset(from, c)];
                    target[pages.value_offset(to, c)] = source[pages.value_offset(from, c)];
                }
            }
        }
    });
}

inline void move(const Call &call, Pool &pool) {
    if (call.integer("bfloat16")) move_entries<Bfloat16>(call, pool);
    else move_entries<Float32>(call, pool);
}

} // namespace jspec
