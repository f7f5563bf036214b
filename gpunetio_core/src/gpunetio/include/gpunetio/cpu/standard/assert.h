// Stands in for the C library's <assert.h>, whose assert would end the whole process. Like it, it has no guard.
#include <gpunetio/cpu/runtime.h>

#undef assert
#ifdef NDEBUG
#define assert(...) void()
#else
#define assert(...) ((__VA_ARGS__) ? void() : gpunetio_cpu_trap("failed assert(" #__VA_ARGS__ ")", __FILE__, __LINE__))
#endif
