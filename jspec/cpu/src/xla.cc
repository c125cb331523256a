// The ops as XLA custom calls. This uses the C interface, since the C++ one would more than double
// the time that a user waits for the compiler.
#include <iterator>

#include "ops.h"
#include "xla/ffi/api/c_api.h"

namespace jspec {
namespace {

Pool *pool = nullptr;

Buffer buffer(void *given) {
    const auto &own = *static_cast<XLA_FFI_Buffer *>(given);
    return {own.data, own.dims, own.rank};
}

XLA_FFI_Error *handle(const Op &op, XLA_FFI_CallFrame *frame) {
    auto *extension = frame->extension_start; // The name of its type depends on the jaxlib.
    if (extension && extension->type == XLA_FFI_Extension_Metadata) { // XLA asks when it registers.
        XLA_FFI_Metadata &about =
            *reinterpret_cast<XLA_FFI_Metadata_Extension *>(extension)->metadata;
        about.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
        about.traits = 0;
        return nullptr;
    }
    Call call{};
    for (Size i = 0; i < frame->args.size; ++i) call.inputs[i] = buffer(frame->args.args[i]);
    for (Size i = 0; i < frame->rets.size; ++i) call.outputs[i] = buffer(frame->rets.rets[i]);
    for (Size i = 0; i < frame->attrs.size; ++i) {
        call.names[i] = {frame->attrs.names[i]->ptr, frame->attrs.names[i]->len};
        call.values[i] = load<double>(static_cast<XLA_FFI_Scalar *>(frame->attrs.attrs[i])->value);
    }
    try {
        op.run(call, *pool);
        return nullptr;
    } catch (const std::bad_alloc &) {
        XLA_FFI_Error_Create_Args error{};
        error.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE;
        error.message = "Out of memory in a CPU kernel.";
        error.errc = XLA_FFI_Error_Code_RESOURCE_EXHAUSTED;
        return frame->api->XLA_FFI_Error_Create(&error);
    }
}

template <std::size_t... INDEX>
XLA_FFI_Handler *handler(std::size_t index, std::index_sequence<INDEX...> /*indices*/) {
    static XLA_FFI_Handler *const HANDLERS[] = {
        [](XLA_FFI_CallFrame *frame) { return handle(OPS[INDEX], frame); }...};
    return HANDLERS[index];
}

} // namespace

// Starts the threads, passes each op's name and handler to `offer`, and returns a tile's rows.
extern "C" __attribute__((visibility("default"))) int
jspec_start(int threads, void (*offer)(const char *, XLA_FFI_Handler *)) {
    if (!pool) pool = new Pool(threads);
    for (std::size_t i = 0; i < std::size(OPS); ++i)
        offer(OPS[i].name.data(), handler(i, std::make_index_sequence<std::size(OPS)>()));
    return TILE_ROWS;
}

} // namespace jspec
