#ifndef GPUNETIO_DEVX_ABI_H
#define GPUNETIO_DEVX_ABI_H

#endif
