// The eth backend's device code.
#pragma once

#include <gpunetio_eth/host/queues.cuh>

namespace gpunetio::eth {

struct BuiltIn {
    using Receiver = host::Receiver;
    using Sender = host::Sender;
};

}  // namespace gpunetio::eth
