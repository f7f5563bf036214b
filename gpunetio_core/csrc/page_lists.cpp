// Checks a list of pages while it is copied to where a kernel reads it. NumPy would take six passes.
#include <algorithm>
#include <new>
#include <type_traits>
#include <vector>

#include "native.h"

namespace {

// In rounds of a fixed length, which compilers vectorise at -O2.
template <class Word, class Each>
Word or_of_all(int64_t count, Each each) {
    constexpr int kRound = 64;
    Word all = 0;
    int64_t i = 0;
    for (; i + kRound <= count; i += kRound)
        for (int j = 0; j < kRound; ++j) all |= each(i + j);
    for (; i < count; ++i) all |= each(i);
    return all;
}

template <class Index>
int64_t copy_in_range(uint32_t* to, const Index* from, int64_t count, uint64_t pages) {
    using Word = std::make_unsigned_t<Index>;
    // One of the two has its sign bit set just if the index is out of range, since there are at most 2^31 pages.
    const Word signs = or_of_all<Word>(count, [=](int64_t i) { return Word(from[i]) | (Word(pages - 1) - Word(from[i])); });
    if (Index(signs) < 0)
        return std::find_if(from, from + count, [=](Index page) { return uint64_t(int64_t(page)) >= pages; }) - from;
    if constexpr (sizeof(Index) == sizeof *to) std::copy_n(reinterpret_cast<const uint32_t*>(from), count, to);
    else std::copy_n(from, count, to);
    return -1;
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
    const uint64_t pages = uint64_t(or_of_all<uint32_t>(count, [=](int64_t i) { return list[i]; })) + 1;  // or fewer
    try {
        return pages / count < kMostMarksForEach ? repeat_by_marking(list, count, pages) : repeat_by_sorting(list, count);
    } catch (const std::bad_alloc&) {
        return -2;
    }
}
