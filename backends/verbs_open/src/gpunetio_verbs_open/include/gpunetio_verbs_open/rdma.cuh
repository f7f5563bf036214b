// The verbs_open backend's device code.
#pragma once

#include <gpunetio_verbs_open/mlx5/queue.cuh>

namespace gpunetio::verbs_open {

using Queue = mlx5::QueuePair<mlx5::SendDoorbell>;

}  // namespace gpunetio::verbs_open
