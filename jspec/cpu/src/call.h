// What an op is given. `ops.py` checks and documents each op's buffers and options.
#pragma once

#include <cstdlib>
#include <new>
#include <string_view>

#include "simd.h"

namespace jspec {

// A row-major array. An optional input that is absent has no elements.
struct Buffer {
    void *data;
    const Size *shape;
    Size rank;

    // A negative axis counts from the last.
    Size dim(int axis) const { return shape[axis < 0 ? rank + axis : axis]; }

    Size size() const {
        Size count = 1;
        for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
        return count;
    }

    template <class T> T *as() const { return size() ? static_cast<T *>(data) : nullptr; }
};

struct Call {
    static constexpr int MOST = 12;
    Buffer inputs[MOST], outputs[MOST];
    std::string_view names[MOST];
    double values[MOST];

    double real(std::string_view name) const {
        for (int i = 0; i < MOST; ++i)
            if (names[i] == name) return values[i];
        std::abort();
    }

    Size integer(std::string_view name) const { return static_cast<Size>(real(name)); }
};

// Uninitialised memory that starts at a cache line. A thread keeps it from call to call.
template <class T> class Scratch {
  public:
    Scratch() = default;
    Scratch(const Scratch &) = delete;
    Scratch &operator=(const Scratch &) = delete;
    ~Scratch() { operator delete(data_, LINE); }

    T *reserve(Size count) {
        if (count > size_) {
            void *larger = operator new(count * sizeof(T), LINE);
            operator delete(data_, LINE);
            data_ = static_cast<T *>(larger);
            size_ = count;
        }
        return data_;
    }

  private:
    static constexpr std::align_val_t LINE{64};
    T *data_ = nullptr;
    Size size_ = 0;
};

} // namespace jspec
