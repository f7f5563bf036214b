// Spells out a kernel's parameters as text inside its binary, where Python finds it to check launches.
// One parameter is "type/size/alignment;". A type is b, i, u or f with a size in bytes, v for void, x for
// anything else, @Name for a handle, [type for a Span, *type for a pointer and *!type for one to const.
// A pointer to an x ends with % and the alignment that it needs.
#pragma once

namespace gpunetio::signature {

template <unsigned capacity>
struct Text {
    char letters[capacity] = {};
    unsigned length = 0;

    __host__ __device__ constexpr void add(const char* more) {
        while (*more) letters[length++] = *more++;
    }
    __host__ __device__ constexpr void add_number(unsigned long number) {
        if (number >= 10) add_number(number / 10);
        letters[length++] = char('0' + number % 10);
    }
};

template <class T, bool is_enum = __is_enum(T)>
struct Kind {
    static constexpr const char* letter = "x";
};
template <class T>
struct Kind<T, true> : Kind<__underlying_type(T)> {};

#define GPUNETIO_KIND(Type, text)                   \
    template <>                                     \
    struct Kind<Type, false> {                      \
        static constexpr const char* letter = text; \
    };
GPUNETIO_KIND(bool, "b")
GPUNETIO_KIND(char, "i")
GPUNETIO_KIND(signed char, "i")
GPUNETIO_KIND(short, "i")
GPUNETIO_KIND(int, "i")
GPUNETIO_KIND(long, "i")
GPUNETIO_KIND(long long, "i")
GPUNETIO_KIND(unsigned char, "u")
GPUNETIO_KIND(unsigned short, "u")
GPUNETIO_KIND(unsigned, "u")
GPUNETIO_KIND(unsigned long, "u")
GPUNETIO_KIND(unsigned long long, "u")
GPUNETIO_KIND(float, "f")
GPUNETIO_KIND(double, "f")
#undef GPUNETIO_KIND

// Void and incomplete types, which appear only behind pointers.
template <class T, class = void>
struct Plain {
    template <class Out>
    static __host__ __device__ constexpr void spell(Out& text, bool = false) { text.add("v"); }
};
template <class T>
struct Plain<T, decltype(void(sizeof(T[1])))> {
    template <class Out>
    static __host__ __device__ constexpr void spell(Out& text, bool is_pointee = false) {
        text.add(Kind<T>::letter);
        text.add_number(sizeof(T));
        if (is_pointee && *Kind<T>::letter == 'x') {
            text.add("%");
            text.add_number(alignof(T));
        }
    }
};

template <class T, class = void>
struct Type : Plain<T> {};
template <class T>
struct Type<T, decltype(void(T::kHandleName))> {
    template <class Out>
    static __host__ __device__ constexpr void spell(Out& text) {
        text.add("@");
        text.add(T::kHandleName);
    }
};
template <class T>
struct Type<T, decltype(void(sizeof(typename T::HandleItem)))> {
    template <class Out>
    static __host__ __device__ constexpr void spell(Out& text) {
        text.add("[");
        Type<typename T::HandleItem>::spell(text);
    }
};

template <class T>
struct Pointee {
    using Bare = T;
    static constexpr const char* prefix = "*";
};
template <class T>
struct Pointee<volatile T> : Pointee<T> {};
template <class T>
struct Pointee<const T> {
    using Bare = T;
    static constexpr const char* prefix = "*!";
};
template <class T>
struct Pointee<const volatile T> : Pointee<const T> {};

template <class T>
struct Type<T*, void> {
    template <class Out>
    static __host__ __device__ constexpr void spell(Out& text) {
        text.add(Pointee<T>::prefix);
        Plain<typename Pointee<T>::Bare>::spell(text, true);
    }
};

template <class T, class Out>
__host__ __device__ constexpr void spell_parameter(Out& text) {
    Type<T>::spell(text);
    text.add("/");
    text.add_number(sizeof(T));
    text.add("/");
    text.add_number(alignof(T));
    text.add(";");
}

template <class... Parameters>
struct Of {
    template <unsigned name_size>
    static __host__ __device__ constexpr auto spell(const char (&name)[name_size]) {
        Text<32 + name_size + 96 * sizeof...(Parameters)> text;
        text.add("gpunetio-kernel ");
        text.add(name);
        text.add("(");
        (spell_parameter<Parameters>(text), ...);
        text.add(")");
        return text;
    }
};

// Deduction picks the kernel even if it shares its name with a built-in, such as `all` or `min`.
template <class... Parameters>
__host__ __device__ Of<Parameters...> of(void (*kernel)(Parameters...));

}  // namespace gpunetio::signature

#define GPUNETIO_SIGNATURE(kernel)                                                                       \
    extern "C" {                                                                                         \
    __device__ auto gpunetio_signature_##kernel = decltype(::gpunetio::signature::of(::kernel))::spell(#kernel); \
    }
