// Runs calls of the kernels without XLA, so that they can run under qemu and the sanitizers.
// test_instruction_sets.py writes them to stdin, and reads their results from stdout.
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "ops.h"

namespace {

using jspec::Size;

// Each array has an allocation of exactly its size, so that reading past its end is seen.
struct Array {
    std::vector<Size> shape;
    std::vector<char> bytes;

    jspec::Buffer buffer() { return {bytes.data(), shape.data(), Size(shape.size())}; }
};

Size number() {
    Size value = 0;
    std::cin >> value;
    return value;
}

std::vector<Array> read_arrays() {
    std::vector<Array> arrays(number());
    for (Array &array : arrays) {
        array.shape.resize(number());
        for (Size &size : array.shape) size = number();
        array.bytes.resize(number());
        std::cin.ignore().read(array.bytes.data(), Size(array.bytes.size()));
    }
    return arrays;
}

} // namespace

int main() {
    std::ios::sync_with_stdio(false);
    static jspec::Pool &pool = *new jspec::Pool(3);
    for (std::string name; std::cin >> name;) {
        jspec::Call call{};
        std::vector<std::string> options(number());
        for (std::size_t i = 0; i < options.size(); ++i) {
            std::cin >> options[i] >> call.values[i];
            call.names[i] = options[i];
        }
        std::vector<Array> inputs = read_arrays(), outputs = read_arrays(), others = outputs;
        for (std::size_t i = 0; i < inputs.size(); ++i) call.inputs[i] = inputs[i].buffer();
        const auto run = [&](std::vector<Array> &results) {
            jspec::Call own = call;
            for (std::size_t i = 0; i < results.size(); ++i) own.outputs[i] = results[i].buffer();
            for (const jspec::Op &op : jspec::OPS)
                if (op.name == name) op.run(own, pool);
        };
        // Two callers contend for the pool, as the devices of a mesh do. They must agree exactly.
        std::thread rival([&] { run(others); });
        run(outputs);
        rival.join();
        for (std::size_t i = 0; i < outputs.size(); ++i) {
            if (outputs[i].bytes != others[i].bytes) return 1;
            std::cout.write(outputs[i].bytes.data(), Size(outputs[i].bytes.size()));
        }
    }
}
