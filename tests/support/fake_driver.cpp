// A stand-in for libcuda over host memory. It is built against NVIDIA's cuda.h, so the compiler holds it to
// the real signatures and structures, and cuda-bindings loads it as it would the driver. Launches go to a hook
// that a test sets.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

struct Map {
  unsigned long long address, flags, dims[5], strides[4];
  unsigned box[5], rank, type, swizzle;
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap), "");

static thread_local std::vector<CUcontext> contexts;
static const CUcontext primary = (CUcontext)0xC0;
static std::map<CUdeviceptr, size_t> live;
static double now_ms;
static long *captured;

#define NEEDS_CONTEXT if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT
#define DONE return CUDA_SUCCESS

extern "C" {
int fake_sm = 90, fake_shared = 232448, fake_registers = 168, fake_allocations, fake_encodings;
int fake_present, fake_wide_clusters, fake_version = 13000;
void (*fake_on_wait)(CUstream waiting, CUstream awaited);
int (*fake_on_launch)(const char *name, const unsigned long long *config, void **parameters);

void fake_set_allocation(CUdeviceptr start, size_t bytes) {
  live.erase(live.lower_bound(start), live.upper_bound(start + bytes - !!bytes));
  if (bytes) live[start] = bytes;
}
CUresult cuGetProcAddress(const char *name, void **found, int, cuuint64_t, CUdriverProcAddressQueryResult *) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *found = dlsym(self, name);
  if (!*found) *found = dlsym(self, (std::string(name) + "_v2").c_str());
  return *found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuInit(unsigned) { return fake_present ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) { *version = fake_version; DONE; }
CUresult cuGetErrorString(CUresult, const char **text) { *text = "said the fake driver"; DONE; }
CUresult cuDeviceGetCount(int *count) { *count = 1; DONE; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; DONE; }
CUresult cuDeviceGetName(char *name, int room, CUdevice) { strncpy(name, "Fake GPU", room); DONE; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = fake_sm / 10; DONE;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = fake_sm % 10; DONE;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; DONE;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = fake_shared; DONE;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 1 << 17; DONE;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { *context = primary; DONE; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = contexts.empty() ? nullptr : contexts.back(); DONE; }
CUresult cuCtxGetDevice(CUdevice *device) { NEEDS_CONTEXT; *device = 0; DONE; }
CUresult cuCtxPushCurrent(CUcontext context) { contexts.push_back(context); DONE; }
CUresult cuCtxPopCurrent(CUcontext *context) { NEEDS_CONTEXT; *context = contexts.back(); contexts.pop_back(); DONE; }
CUresult cuCtxSynchronize() { NEEDS_CONTEXT; DONE; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  NEEDS_CONTEXT;
  *module = (CUmodule)1;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}
struct CUfunc_st { char *name; unsigned shared_limit; };
CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
  *function = new CUfunc_st{strdup(name), 49152};
  DONE;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->shared_limit = value;
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) fake_wide_clusters = value;
  DONE;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
  *value = fake_registers;
  return which == CU_FUNC_ATTRIBUTE_NUM_REGS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction, int threads, size_t) {
  NEEDS_CONTEXT;
  *blocks = 2048 / threads;
  DONE;
}
CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *dims, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  NEEDS_CONTEXT;
  if ((size_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
  Map map = {(unsigned long long)address, 1 << 21, {}, {}, {}, rank, type, swizzle};
  for (unsigned i = 0; i < rank; ++i) {
    if (steps[i] < 1 || steps[i] > 8 || box[i] > 256 || (i && strides[i - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    map.dims[i] = dims[i], map.box[i] = box[i];
    if (i) map.strides[i - 1] = strides[i - 1];
  }
  memcpy(out, &map, sizeof map);
  ++fake_encodings;
  DONE;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
  NEEDS_CONTEXT;
  if (extra || c->sharedMemBytes > function->shared_limit) return CUDA_ERROR_INVALID_VALUE;
  if (captured) { ++*captured; DONE; }
  bool overlaps = c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                  c->attrs->value.programmaticStreamSerializationAllowed == 1;
  unsigned long long config[] = {c->gridDimX,  c->gridDimY,       c->gridDimZ,        c->blockDimX, c->blockDimY,
                                 c->blockDimZ, c->sharedMemBytes, (size_t)c->hStream, overlaps};
  return (CUresult)(fake_on_launch ? fake_on_launch(function->name, config, parameters) : 0);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr pointer) {
  auto at = live.upper_bound(pointer);
  bool inside = at != live.begin() && (--at, pointer < at->first + at->second);
  for (unsigned i = 0; i < count; ++i) switch (which[i]) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)values[i] = inside ? CU_MEMORYTYPE_DEVICE : 0; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)values[i] = inside ? 0 : -2; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)values[i] = inside ? at->first : 0; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  DONE;
}
CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes) {
  NEEDS_CONTEXT;
  *pointer = (CUdeviceptr)aligned_alloc(256, (bytes + 255) / 256 * 256);
  ++fake_allocations;
  DONE;
}
CUresult cuMemFree(CUdeviceptr pointer) { NEEDS_CONTEXT; free((void *)pointer); --fake_allocations; DONE; }
CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t bytes, CUstream) { return cuMemAlloc(pointer, bytes); }
CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream) { return cuMemFree(pointer); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t n) { NEEDS_CONTEXT; memcpy((void *)to, from, n); DONE; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t n) { NEEDS_CONTEXT; memcpy(to, (void *)from, n); DONE; }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t n) { return cuMemcpyDtoH((void *)to, from, n); }
CUresult cuMemsetD8(CUdeviceptr to, unsigned char byte, size_t n) { NEEDS_CONTEXT; memset((void *)to, byte, n); DONE; }

// A graph is its count of launches, each of which takes 5 us.
CUresult cuStreamCreate(CUstream *stream, unsigned) { NEEDS_CONTEXT; *stream = (CUstream)0x57; DONE; }
CUresult cuStreamDestroy(CUstream) { DONE; }
CUresult cuStreamSynchronize(CUstream) { NEEDS_CONTEXT; DONE; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *status) { *status = (CUstreamCaptureStatus)!!captured; DONE; }
CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode) { captured = new long(0); DONE; }
CUresult cuStreamEndCapture(CUstream, CUgraph *graph) { *graph = (CUgraph)captured; captured = nullptr; DONE; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *) { DONE; }
CUresult cuGraphInstantiate(CUgraphExec *runnable, CUgraph graph, unsigned long long) { *runnable = (CUgraphExec)graph; DONE; }
CUresult cuGraphLaunch(CUgraphExec runnable, CUstream) { now_ms += *(long *)runnable * 0.005; DONE; }
CUresult cuGraphExecDestroy(CUgraphExec) { DONE; }
CUresult cuGraphDestroy(CUgraph graph) { delete (long *)graph; DONE; }
CUresult cuEventCreate(CUevent *event, unsigned) { NEEDS_CONTEXT; *event = (CUevent) new double[2]; DONE; }
CUresult cuEventDestroy(CUevent event) { delete[] (double *)event; DONE; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  *(double *)event = now_ms, ((CUstream *)event)[1] = stream;
  DONE;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  fake_on_wait(stream, ((CUstream *)event)[1]);
  DONE;
}
CUresult cuEventSynchronize(CUevent) { DONE; }
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent stop) { *ms = *(double *)stop - *(double *)start; DONE; }
}
