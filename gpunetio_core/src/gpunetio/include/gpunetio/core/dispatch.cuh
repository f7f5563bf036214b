// How a family finds a queue's backend, among those that a kernel was compiled with.
#pragma once

#include <gpunetio/core/control.cuh>

// Defines has_MEMBER<Backend>::value.
#define GPUNETIO_DETECT(member)                        \
    template <class Backend, class = void>             \
    struct has_##member {                              \
        static constexpr bool value = false;           \
    };                                                 \
    template <class Backend>                           \
    struct has_##member<Backend, decltype(void(&Backend::member))> { \
        static constexpr bool value = true;            \
    };

namespace gpunetio::detail {

template <class... Backends>
struct List {
    // Calls `visit` with the state of the backend whose tag matches, if one does.
    template <class Visit>
    static GPUNETIO_DEVICE bool dispatch(uint32_t tag, uint64_t state, Visit visit) {
        return ((tag == Backends::tag && (visit(platform::pointer<typename Backends::Type>(state)), true)) || ...);
    }
};

template <class Pointer>
struct Pointee;
template <class T>
struct Pointee<T*> {
    using Type = T;
};

}  // namespace gpunetio::detail
