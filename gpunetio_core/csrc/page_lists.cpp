// Checks a list of pages while it is copied to where a kernel reads it. NumPy would take six passes.
#include <algorithm>
#include <new>
#include <vector>

#include "native.h"

namespace {

template <class Index>
int64_t copy_in_range(uint32_t* to, const Index* from, int64_t count, uint64_t pages) {
    bool is_in_range = true;
    for (int64_t i = 0; i < count; ++i) {
        is_in_range &= uint64_t(int64_t(from[i])) < pages;
        to[i] = uint32_t(from[i]);
    }
    if (is_in_range) return -1;
    return std::find_if(from, from + count, [=](Index page) { return uint64_t(int64_t(page)) >= pages; }) - from;
}

int64_t repeat_by_marking(const uint32_t* list, int64_t count, uint64_t pages) {
    std::vector<uint64_t> marks(pages / 64 + 1);
    for (int64_t i = 0; i < count; ++i) {
        const uint64_t bit = uint64_t(1) << list[i] % 64;
        if (marks[list[i] / 64] & bit) return list[i];
        marks[list[i] / 64] |= bit;
    }
    return -1;
}

int64_t repeat_by_sorting(const uint32_t* list, int64_t count) {
    std::vector<uint32_t> sorted(list, list + count);
    std::sort(sorted.begin(), sorted.end());
    const auto found = std::adjacent_find(sorted.begin(), sorted.end());
    return found == sorted.end() ? -1 : int64_t(*found);
}

}  // namespace

int64_t gpunetio_copy_page_list(uint32_t* to, const void* from, int width, int64_t count, uint64_t pages) {
    return width == 4 ? copy_in_range(to, static_cast<const int32_t*>(from), count, pages)
                      : copy_in_range(to, static_cast<const int64_t*>(from), count, pages);
}

int64_t gpunetio_find_repeated_page(const uint32_t* list, int64_t count) {
    constexpr uint64_t kMostMarksForEach = 4096;  // clearing more takes longer than sorting
    if (count < 2) return -1;
    const uint64_t pages = uint64_t(*std::max_element(list, list + count)) + 1;
    try {
        return pages / count < kMostMarksForEach ? repeat_by_marking(list, count, pages) : repeat_by_sorting(list, count);
    } catch (const std::bad_alloc&) {
        return -2;
    }
}
