// DEVX event channels. An event is its subscription's cookie, then struct mlx5_eqe of Linux's device.h.
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>

#include "firmware.hpp"

namespace card {

constexpr uint32_t COOKIE_BYTES = 8, EQE_BYTES = 64, MOST_EVENT_TYPES = 16;
constexpr uint16_t EQE_CQ_ERROR = 0x04, EQE_WQ_FATAL = 0x05, EQE_WQ_REQUEST_ERROR = 0x10, EQE_WQ_ACCESS_ERROR = 0x11;

void create_event_channel(Method& method) {
    uint32_t flags = method[MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS].data;
    require(!(flags & ~MLX5_IB_UAPI_DEVX_CR_EV_CH_FLAGS_OMIT_DATA), EINVAL, "an unknown flag");
    auto channel = std::make_shared<Events>(COOKIE_BYTES + (flags ? 0 : EQE_BYTES));
    int fd = channel->open();
    the().channels[fd] = channel;
    watch_descriptor(fd);
    method[MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE].data = fd;
}

void subscribe_event(Method& method) {
    require(method.context.devx, EINVAL, "the context has no DEVX");
    auto channel = the().channels.find(method[MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_HANDLE].data);
    require(channel != the().channels.end(), EBADF, "no such channel");
    bool plain = method.has(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE) &&
                 !method.has(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM);
    require(plain, EOPNOTSUPP, "the double sends only an object's events, and only to a channel");
    DevxObject& object = find(the().objects, method[MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE].data, method.context);
    Bytes list = method.take(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST);
    require(!list.empty() && list.size() % 2 == 0 && list.size() / 2 <= MOST_EVENT_TYPES, EINVAL,
            "a bad list of events");
    std::vector<uint16_t> types(list.size() / 2);
    memcpy(types.data(), list.data(), list.size());
    // Those that Linux's is_legacy_obj_event_num lets an object have.
    const std::set<uint16_t> known{0x00, 0x01, 0x02, 0x03, 0x04, 0x05, 0x07, 0x10,
                                   0x11, 0x12, 0x13, 0x14, 0x18, 0x1c, 0x1d};
    for (uint16_t type : types) require(known.count(type), EINVAL, "an object has no such event");
    uint64_t cookie = method[MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE].data;
    for (uint16_t type : types) object.subscriptions.push_back({type, cookie, channel->second});
}

void post_devx_event(const QueuePair* qp, const CompletionQueue* cq, Event event) {
    uint16_t type = std::array{EQE_CQ_ERROR, EQE_WQ_FATAL, EQE_WQ_REQUEST_ERROR, EQE_WQ_ACCESS_ERROR}.at(event);
    for (auto& [handle, object] : the().objects) {
        if (qp ? object.queue != qp : object.kind != CREATE_CQ || &the().cqs.at(object.number) != cq) continue;
        uint8_t bytes[COOKIE_BYTES + EQE_BYTES] = {}, *entry = bytes + COOKIE_BYTES;
        entry[1] = type;
        if (qp) put32(entry + 56, object.number);
        else put32(entry + 32, object.number), entry[43] = 1;  // the syndrome of an overrun
        for (auto& subscription : object.subscriptions) {
            memcpy(bytes, &subscription.cookie, COOKIE_BYTES);
            if (auto channel = subscription.channel.lock(); channel && subscription.type == type)
                channel->post_bytes(bytes);
        }
    }
}

}  // namespace card
