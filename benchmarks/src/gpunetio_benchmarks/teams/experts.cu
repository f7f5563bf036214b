// The kernels of team-experts. They are in a header, which programs may include too.
#include "experts.cuh"
