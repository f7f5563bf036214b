#include <cstring>

#include "native.h"

void gpunetio_copy_messages(char* dst, const char* src, size_t bytes, size_t count, size_t rounds) {
    for (size_t round = 0; round < rounds; ++round) {
        for (size_t at = 0; at < bytes * count; at += bytes) memcpy(dst + at, src + at, bytes);
        asm volatile("" ::: "memory");  // or every round but the last could be dropped
    }
}
