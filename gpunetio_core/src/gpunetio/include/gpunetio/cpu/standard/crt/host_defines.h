// Only nvcc's own package has this header, and the prelude stands in for it.
