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

// A backend's type may say `using Covers = Other`, if its code also serves Other's state. A kernel with both then
// holds one copy of that code.
template <class Type, class Other, class = Other*>
constexpr bool covers = false;
template <class Type, class Other>
constexpr bool covers<Type, Other, typename Type::Covers*> = true;

template <class... Backends>
struct List {
    // Calls `visit` with the state of the backend whose tag matches, if one does.
    template <class Visit>
    static GPUNETIO_DEVICE bool dispatch(uint32_t tag, uint64_t state, Visit visit) {
        return (dispatch_to<typename Backends::Type, Backends::tag>(tag, state, visit) || ...);
    }

private:
    template <class Type, uint32_t own_tag, class Visit>
    static GPUNETIO_DEVICE bool dispatch_to(uint32_t tag, uint64_t state, Visit& visit) {
        if constexpr ((covers<typename Backends::Type, Type> || ...)) {
            return false;
        } else {
            if (tag != own_tag && !((covers<Type, typename Backends::Type> && tag == Backends::tag) || ...)) return false;
            visit(platform::pointer<Type>(state));
            return true;
        }
    }
};

template <class Pointer>
struct Pointee;
template <class T>
struct Pointee<T*> {
    using Type = T;
};

}  // namespace gpunetio::detail
