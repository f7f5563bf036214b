/* A stand-in for GDRCopy. It maps memory at its own address, refuses what the real one refuses, and says at exit
 * what was done and what was left open. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { GPU_PAGE = 1 << 16, MOST_PINS = 256 };

static struct {
    unsigned long address;
    size_t size;
    int pinned, mapped;
} pins[MOST_PINS];
static int opened, pins_made, maps_made, misuses;

static int refuse(void) {
    ++misuses;
    return EINVAL;
}

void* gdr_open(void) {
    if (getenv("NO_GDRDRV")) return NULL;
    ++opened;
    return &opened;
}

int gdr_close(void* gdr) { return gdr == &opened && opened-- > 0 ? 0 : refuse(); }

int gdr_pin_buffer(void* gdr, unsigned long address, size_t size, unsigned long long token, unsigned space,
                   unsigned long* handle) {
    if (gdr != &opened || !opened || address % GPU_PAGE || !size || token || space || pins_made == MOST_PINS)
        return refuse();
    pins[pins_made].address = address;
    pins[pins_made].size = size;
    pins[pins_made].pinned = 1;
    *handle = pins_made++;
    return 0;
}

int gdr_map(void* gdr, unsigned long handle, void** mapping, size_t size) {
    if (gdr != &opened || !pins[handle].pinned || pins[handle].mapped || size > pins[handle].size) return refuse();
    pins[handle].mapped = 1;
    ++maps_made;
    *mapping = (void*)pins[handle].address;
    return 0;
}

int gdr_unmap(void* gdr, unsigned long handle, void* mapping, size_t size) {
    if (gdr != &opened || !pins[handle].mapped || mapping != (void*)pins[handle].address || size != pins[handle].size)
        return refuse();
    pins[handle].mapped = 0;
    return 0;
}

int gdr_unpin_buffer(void* gdr, unsigned long handle) {
    if (gdr != &opened || !opened || !pins[handle].pinned || pins[handle].mapped) return refuse();
    pins[handle].pinned = 0;
    return 0;
}

__attribute__((destructor)) static void report(void) {
    int left = opened;
    for (int i = 0; i < pins_made; ++i) left += pins[i].pinned;
    fprintf(stderr, "gdrcopy: %d mapped, %d left, %d misuses\n", maps_made, left, misuses);
}
