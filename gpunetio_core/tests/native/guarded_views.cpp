// guarded_views FRAMES CASES FILTERS: looks at each frame once against the unreadable page before it, and once against
// the one after it, and writes both results. With a fourth argument each frame is a byte shorter than it claims.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <vector>

#define GUARDED
#include "views.cu"

template <class T>
static std::vector<T> read_all(const char* path) {
    std::vector<T> items;
    FILE* file = fopen(path, "rb");
    for (T item; fread(&item, sizeof item, 1, file);) items.push_back(item);
    return items;
}

int main(int count, char** arguments) {
    auto frames = read_all<uint8_t>(arguments[1]);
    auto filters = read_all<uint8_t>(arguments[3]);
    constexpr size_t kRoom = 1 << 16, kGuard = 1 << 20;  // further than any length in a header reaches
    auto* room = static_cast<uint8_t*>(mmap(0, kRoom + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (mprotect(room += kGuard, kRoom, PROT_READ | PROT_WRITE)) return 1;
    for (Case one : read_all<Case>(arguments[2])) {
        size_t size = one.size - (count > 4 && one.size);
        for (uint8_t* frame : {room, room + kRoom - size}) {
            memcpy(frame, &frames[one.offset], size);
            Seen seen = look(frame, one, filters.data(), filters.size());
            fwrite(&seen, sizeof seen, 1, stdout);
        }
    }
}
