// Commands to the ConnectX double, where the real SDK sends DevX commands to a card.
#pragma once

#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "objects.hpp"

struct Nothing {};

template <class Response = Nothing, class Core, class Driver = Nothing>
Response command(const stand_in::Object& object, uint32_t code, const Core& core, const Driver& driver = {}) {
    using namespace stand_in;
    Response response{};
    ib_uverbs_cmd_hdr header{code | IB_USER_VERBS_CMD_FLAG_EXTENDED, sizeof core / 8, sizeof response / 8};
    ib_uverbs_ex_cmd_hdr more{number(&response), sizeof driver / 8};
    std::string bytes;
    auto append = [&](auto& part) { bytes.append(reinterpret_cast<const char*>(&part), sizeof part); };
    append(header), append(more), append(core), append(driver);
    auto* context = find(object.pointer("context"), "context").pointer<IbvContext>("ibv_context");
    if (write(context->command_descriptor, bytes.data(), bytes.size()) < 0) refuse(DRIVER, strerror(errno));
    return response;
}
