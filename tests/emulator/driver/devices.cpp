// The calls that describe and select devices, in the runtime, the driver and NVML.
#include <climits>
#include <cstring>

#include "queues.h"

using namespace emulator;

namespace {

constexpr int CUDA_13 = 13000;

// An A100's, but for the name, the memory and the architecture.
cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  std::strcpy(properties.name, "cudarpc emulator (no GPU)");
  std::memset(&properties.uuid, 0x40 + device, sizeof properties.uuid);
  properties.pciBusID = device;
  properties.totalGlobalMem = device_capacity();
  properties.major = int(setting("SM", 80)) / 10;
  properties.minor = int(setting("SM", 80)) % 10;
  properties.unifiedAddressing = 1;
  properties.warpSize = 32;
  properties.multiProcessorCount = 108;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxThreadsPerBlock = properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT_MAX;
  properties.maxGridSize[1] = properties.maxGridSize[2] = 65535;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 65536;
  properties.sharedMemPerBlock = 49152;
  properties.sharedMemPerBlockOptin = properties.sharedMemPerMultiprocessor = 166912;
  return properties;
}

int attribute_of(int device, cudaDeviceAttr attribute) {
  cudaDeviceProp properties = properties_of(device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock: return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrWarpSize: return properties.warpSize;
    default: return 1;  // most of the others ask whether a feature is there
  }
}

bool exists(int device) { return device >= 0 && device < device_count(); }

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(intptr_t(device) + 1); }

template <class Out, class Value>
cudaError_t answer(Out *out, Value value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDA_13); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_13); }

cudaError_t cudaPeekAtLastError() { return process.fault ? process.fault : this_thread.last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  this_thread.last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int *count) {
  ENTER(driver);
  return answer(count, device_count());
}

cudaError_t cudaGetDevice(int *device) {
  ENTER(driver);
  return answer(device, this_thread.device);
}

// Since CUDA 12, selecting a device makes its context.
cudaError_t cudaSetDevice(int device) {
  ENTER(driver);
  if (!exists(device)) return failure(cudaErrorInvalidDevice);
  make_context(this_thread.device = device, __func__);
  this_thread.has_context = true;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  ENTER(driver);
  return exists(device) ? answer(properties, properties_of(device)) : failure(cudaErrorInvalidDevice);
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
  return answer(value, attribute_of(device, attribute));
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
  std::snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, setting("PEER_ACCESS", 1)); }

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  ENTER(context);
  make_context(peer, __func__);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ENTER(context);
  for (auto &capture : process.captures)  // in every mode
    if (capture->origin->device == this_thread.device) return invalidate(*capture);
  return host_wait_for_device(lock, this_thread.device);
}

// The driver's error codes are the runtime's, as far as they are used here.
CUresult cuInit(unsigned) {
  Lock lock;
  return CUresult(enter(__func__, Needs::driver));
}

CUresult cuDriverGetVersion(int *version) { return CUresult(answer(version, CUDA_13)); }
CUresult cuDeviceGet(CUdevice *device, int index) { return CUresult(answer(device, index)); }
CUresult cuDeviceGetCount(int *count) { return CUresult(answer(count, device_count())); }
#undef cuDeviceGetUuid  // torch's own RPC looks up the name without _v2
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return CUresult(answer(uuid, properties_of(device).uuid)); }
CUresult cuGetErrorName(CUresult, const char **name) { return CUresult(answer(name, "EMULATED_ERROR")); }
CUresult cuGetErrorString(CUresult, const char **text) { return CUresult(answer(text, "an emulated error")); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(answer(value, attribute_of(device, cudaDeviceAttr(attribute))));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  Lock lock;
  *flags = 0;
  return CUresult(answer(active, process.contexts.contains(device)));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  Lock lock;
  make_context(device, __func__);
  return CUresult(answer(context, context_of(device)));
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return CUresult(answer(context, this_thread.has_context ? context_of(this_thread.device) : nullptr));
}

CUresult cuCtxSetCurrent(CUcontext context) {
  this_thread.has_context = context != nullptr;
  if (context) this_thread.device = reinterpret_cast<intptr_t>(context) - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return CUresult(answer(device, this_thread.device)); }

// NVIDIA's own runtime starts with this. It gets here only through a call that the emulator lacks.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

// Torch counts devices through NVML, which does not start the driver.
int nvmlDeviceGetCount_v2(unsigned *count) { return answer(count, device_count()); }
int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count) { return answer(count, 0); }
}
