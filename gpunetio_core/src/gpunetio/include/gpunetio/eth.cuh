// The eth family: what a kernel includes. docs/eth.md says what each call promises.
#pragma once

#include <gpunetio/eth/filter.h>
#include <gpunetio/eth/headers.cuh>
#include <gpunetio/eth/placements.cuh>
#include <gpunetio/eth/receiver.cuh>
#include <gpunetio/eth/sender.cuh>

namespace gpunetio::eth {

using gpunetio::Scope;

}  // namespace gpunetio::eth
