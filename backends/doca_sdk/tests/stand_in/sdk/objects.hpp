// What the three stand-in libraries share: every object that the caller holds, and the frame of a call.
// They follow NVIDIA's public samples and open wrapper, and share no declaration with the product.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

using doca_error_t = int;
using Handle = void*;  // never dereferenced and never used twice, so a stale or mistyped one is caught

namespace stand_in {

enum Error { IN_USE = 3, NOT_SUPPORTED, INVALID_VALUE = 6, NO_MEMORY, NOT_FOUND = 16, BAD_STATE = 18, DRIVER = 21 };
constexpr uint64_t PAGE = 4096;

// The starts of libibverbs' and libmlx5's structs, so that building needs none of their headers.
struct IbvDomain {
    void* context;
};
struct DevxUar {
    uint8_t *doorbell, *page;
    uint32_t page_id;
};

struct Object {
    std::string kind;
    Handle handle;
    std::map<std::string, uint64_t> values;
    std::vector<Handle> uses;  // which must outlive it
    std::function<void()> release;

    bool has(const char* name) const { return values.count(name); }
    uint64_t get(const char* name) const;  // a violation if it was never set
    uint64_t get(const char* name, uint64_t otherwise) const { return has(name) ? get(name) : otherwise; }
    template <class T = void>
    T* pointer(const char* name) const { return reinterpret_cast<T*>(get(name)); }
};

inline uint64_t number(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// Each runs the body under one lock, and logs a line.
doca_error_t call(const char* name, const std::function<void()>& body);
void getter(const char* name, const std::function<void()>& body);  // returns no status, so is never made to fail
doca_error_t destroy(const char* name, Handle, const char* kind);

// Inside a body. `expect` is for the caller's mistakes, and `refuse` for what a machine cannot do.
void expect(bool condition, const std::string& violation, Error = INVALID_VALUE);
[[noreturn]] void refuse(Error, const std::string& why);
void note(const std::string& key, uint64_t value);
void note(const std::string& key, const std::string& text);
void note(const Object&);
Object& find(Handle, const char* kind);
std::vector<Object*> all(const char* kind);
Object& make(const char* kind, std::vector<Handle> uses = {}, std::map<std::string, uint64_t> values = {});
void remove(Object&);
bool switched_off(const char* knob);

void* symbol(const char* library, const char* name);
template <class Result, class... Arguments>
Result foreign(const char* library, const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(symbol(library, name))(arguments...);
}
constexpr char IBVERBS[] = "libibverbs.so.1", MLX5[] = "libmlx5.so.1", CUDA[] = "libcuda.so.1";
constexpr const char* DOUBLE = nullptr;  // it is preloaded

// With no CUDA context, GPU memory is host memory that the double takes for a GPU's.
bool has_cuda_context();
bool is_real(Handle gpu);
int export_dmabuf(Handle gpu, void* address, size_t size);

template <class T>
T& out(T* pointer) {
    expect(pointer, "a result has nowhere to go");
    return *pointer;
}

}  // namespace stand_in

#define EXPORT extern "C" doca_error_t
#define DESTROYS(function, kind) \
    EXPORT function(Handle handle) { return stand_in::destroy(__func__, handle, kind); }
