// Memory that is registered for DEVX, in which firmware commands place rings and doorbell records.
#include <rdma/mlx5_user_ioctl_cmds.h>

#include "firmware.hpp"

namespace card {

// The largest page that Linux might choose, were the memory contiguous. A ring must start on one.
static uint64_t page_size(const Region& region, uint64_t permitted_sizes) {
    for (uint64_t size = 1ull << 63; size > PAGE; size /= 2)
        if (permitted_sizes & size && region.address % size == 0 && region.length % size == 0) return size;
    require(permitted_sizes & PAGE, EINVAL, "no permitted page size fits the memory");
    return PAGE;
}

void reg_umem(Method& method) {
    uint64_t address = method[MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR].data,
             length = method[MLX5_IB_ATTR_DEVX_UMEM_REG_LEN].data;
    uint32_t access = method[MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS].data;
    bool dmabuf = method.has(MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD);
    method.line("dmabuf", dmabuf);
    require(method.context.devx, EINVAL, "the context has no DEVX");
    if (dmabuf) {
        bool supported = knob("DMABUF") != "0" && knob("DMABUF_UMEM") != "0";
        require(supported, EPROTONOSUPPORT, "this kernel's umem takes no dma-buf");
        int fd = method[MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD].data;
        method.line("offset", address);
        check_dmabuf(fd, address, length);
        auto start = exported_address(fd);
        require(start.has_value(), EINVAL, "the descriptor is not a dma-buf");
        address += *start;
    }
    constexpr uint32_t KNOWN = IB_UVERBS_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_REMOTE_WRITE |
                               IB_UVERBS_ACCESS_REMOTE_READ | IB_UVERBS_ACCESS_RELAXED_ORDERING;
    require(!(access & ~KNOWN), EINVAL, "a umem cannot have that access");
    Region region{&method.context, 0, access, address, address, length, false};
    pin_region(region, dmabuf, method.line);
    bool sized = method.has(MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP);
    uint64_t page = page_size(region, sized ? method[MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP].data : ~0ull);

    uint32_t number = the().next_handle++;
    the().umems[number] = {region, page};
    DevxObject object{&method.context, CREATE_UMEM, number, [number] { the().umems.erase(number); }};
    method[MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE].data = add_object(object);
    method.give(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, number);
    method.line("umem", number)("page_size", page);
}

void dereg_umem(Method& method) {
    uint32_t handle = method[MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE].data;
    method.line("umem", find(the().objects, handle, method.context).number);
    remove_object(method.context, handle);
}

static Place place_in(const Umem& umem, uint64_t offset, uint64_t length) {
    check(length <= umem.length && offset <= umem.length - length, BAD_PARAMETER, "a ring or record leaves its umem");
    return {reinterpret_cast<uint8_t*>(umem.address + offset), umem.on_gpu};
}

Place Mailbox::use_ring(uint32_t number, uint64_t offset, uint64_t length, bool written) {
    const Umem& umem = the().umems.at(use(CREATE_UMEM, number).number);
    check(umem.address % PAGE == 0 && offset % umem.page_size == 0, BAD_PARAMETER,
          "a ring does not start on a page of its umem");
    check(!written || umem.access & IB_UVERBS_ACCESS_LOCAL_WRITE, BAD_PARAMETER, "the card may not write the umem");
    return place_in(umem, offset, length);
}

Record Mailbox::use_record(uint32_t number, uint64_t offset) {
    const Umem& umem = the().umems.at(use(CREATE_UMEM, number).number);
    check((umem.address + offset) % 8 == 0, BAD_PARAMETER, "a doorbell record is misaligned");
    Place place = place_in(umem, offset, 8);
    return {reinterpret_cast<uint32_t*>(place.bytes), place.on_gpu};
}

}  // namespace card
