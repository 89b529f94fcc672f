"""A CUDA kernel for the tests of dependent launch."""

# It lets the next kernel start at once, and only writes much later.
LATE_FILL = r"""
extern "C" __global__ void late_fill(unsigned short* data, int count, int bits) {
  asm volatile("griddepcontrol.launch_dependents;");
  const long long start = clock64();
  while (clock64() - start < 20000000) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) data[i] = bits;
}
"""
