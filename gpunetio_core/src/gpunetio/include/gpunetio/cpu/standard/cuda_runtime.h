// The prelude has all of this header that a kernel can use.
