// Every op, by the name that `ops.py` calls it.
#pragma once

#include "attention.h"
#include "product.h"
#include "sampling.h"

namespace jspec {

struct Op {
    std::string_view name;
    void (*run)(const Call &, Pool &);
};

constexpr Op OPS[] = {
    {"transform", transform}, {"product", product}, {"attention", attention},
    {"move", move},           {"best_of", best_of}, {"find_threshold", find_threshold},
    {"masses", masses},
};

} // namespace jspec
