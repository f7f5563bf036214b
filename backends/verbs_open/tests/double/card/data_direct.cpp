// Data Direct's two calls, which older versions of libmlx5 lack. dlsym finds these in their place.
#include <dlfcn.h>

#include "card.hpp"

namespace card {

constexpr int BY_DATA_DIRECT = 1;  // MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT

static thread_local bool registering_directly;

static int get_data_direct_sysfs_path(void*, char* to, size_t room) {
    std::string path = knob("DATA_DIRECT");
    if (path.empty()) return ENODEV;
    if (path.size() >= room) return ENOSPC;
    memcpy(to, path.c_str(), path.size() + 1);
    return 0;
}

static void* reg_dmabuf_directly(void* domain, uint64_t offset, size_t length, uint64_t iova, int fd, int access,
                                 int how) {
    if (how & ~BY_DATA_DIRECT) return errno = EOPNOTSUPP, nullptr;
    void* verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
    auto plain =
        reinterpret_cast<void* (*)(void*, uint64_t, size_t, uint64_t, int, int)>(dlsym(verbs, "ibv_reg_dmabuf_mr"));
    dlclose(verbs);
    registering_directly = how;
    void* mr = plain(domain, offset, length, iova, fd, access);
    registering_directly = false;
    return mr;
}

void* data_direct_function(const char* name) {
    if (!strcmp(name, "mlx5dv_get_data_direct_sysfs_path")) return reinterpret_cast<void*>(get_data_direct_sysfs_path);
    return strcmp(name, "mlx5dv_reg_dmabuf_mr") ? nullptr : reinterpret_cast<void*>(reg_dmabuf_directly);
}

void check_data_direct(uint64_t iova, Line& line) {
    line("data_direct", registering_directly);
    if (!registering_directly) return;
    require(iova % PAGE == 0, EOPNOTSUPP, "Data Direct needs an iova that starts a page");
    require(!knob("DATA_DIRECT").empty(), EINVAL, "the card has no Data Direct");
}

}  // namespace card
