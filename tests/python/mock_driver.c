// A stand-in for libcuda.so.1 with one GPU, of MOCK_CAPABILITY and MOCK_SHARED_BYTES. It runs no kernel. It prints what
// it is asked to load and launch, and refuses what such a GPU would. The functions that are not here do nothing.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { invalid_value = 1, not_supported = 801 };

struct LaunchAttribute {
  int id;
  _Alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  struct LaunchAttribute* attributes;
  unsigned attribute_count;
};

static int reserved_bytes;

static int setting(const char* name) { return atoi(getenv(name)); }

static int answer(int* to, int value) {
  *to = value;
  return 0;
}

static int needs_sm_90(void) { return setting("MOCK_CAPABILITY") >= 90 ? 0 : not_supported; }

// NVRTC asks a driver for its cache in this way.
int cuGetExportTable(void) { return not_supported; }
int cuDriverGetVersion(int* version) { return answer(version, 13000); }
int cuDeviceGetCount(int* count) { return answer(count, 1); }
int cuTensorMapEncodeTiled(void) { return needs_sm_90(); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count) { return answer(count, 1); }
int cuOccupancyMaxActiveClusters(int* count) { return answer(count, 1) | needs_sm_90(); }

int cuDeviceGetName(char* name, int size) {
  snprintf(name, size, "Mock");
  return 0;
}

int cuDeviceGetAttribute(int* value, int which) {
  if (which == 16) return answer(value, 40);
  if (which == 75) return answer(value, setting("MOCK_CAPABILITY") / 10);
  if (which == 76) return answer(value, setting("MOCK_CAPABILITY") % 10);
  return which == 97 ? answer(value, setting("MOCK_SHARED_BYTES")) : invalid_value;
}

int cuMemAlloc_v2(void** address, size_t bytes) { return posix_memalign(address, 256, bytes); }
int cuMemAllocAsync(void** address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }

int cuMemcpy(void* to, const void* from, size_t bytes) {
  memcpy(to, from, bytes);
  return 0;
}

int cuModuleLoadData(void** module, const char* image) {
  printf("mock: load %s\n", memcmp(image, "\177ELF", 4) == 0 ? "cubin" : strstr(image, ".target") ? "ptx" : "nothing");
  return fflush(stdout);
}

int cuFuncSetAttribute(void* function, int which, int bytes) {
  if (bytes > reserved_bytes) reserved_bytes = bytes;
  return which == 8 && bytes <= setting("MOCK_SHARED_BYTES") ? 0 : invalid_value;
}

int cuLaunchKernelEx(const struct LaunchConfig* config) {
  printf("mock: launch");
  for (unsigned i = 0; i < config->attribute_count; ++i)
    printf(config->attributes[i].id == 6 ? " dependent" : " cluster");
  printf("\n");
  fflush(stdout);
  if (config->shared_bytes > reserved_bytes) return invalid_value;
  return config->attribute_count > 0 ? needs_sm_90() : 0;
}
