// A CUDA runtime and driver for eight H100s that do not exist. Device memory is host memory, every stream is idle,
// and kernels are counted but not run. Entry points that are not here return success; `library.py` generates them.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#include "stub.h"

Counts stub_counts;

namespace {

constexpr int kDevices = 8, kPinned = -1, kPageable = -2;
constexpr size_t kMemory = 80ul << 30, kSmallCopy = 1 << 20;

const std::map<int, int> kH100 = {
    {cudaDevAttrComputeCapabilityMajor, 9},
    {cudaDevAttrComputeCapabilityMinor, 0},
    {cudaDevAttrMultiProcessorCount, 132},
    {cudaDevAttrWarpSize, 32},
    {cudaDevAttrMaxThreadsPerBlock, 1024},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
    {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
    {cudaDevAttrMaxBlockDimX, 1024},
    {cudaDevAttrMaxBlockDimY, 1024},
    {cudaDevAttrMaxBlockDimZ, 64},
    {cudaDevAttrMaxGridDimX, 2147483647},
    {cudaDevAttrMaxGridDimY, 65535},
    {cudaDevAttrMaxGridDimZ, 65535},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
    {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
    {cudaDevAttrL2CacheSize, 50 << 20},
    {cudaDevAttrClockRate, 1980000},
    {cudaDevAttrMemoryClockRate, 2619000},
    {cudaDevAttrGlobalMemoryBusWidth, 5120},
};

struct Allocation {
  size_t size;
  int place;  // a device, or kPinned
};

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_memory;
  cudaStream_t stream;
};

thread_local int current_device;
thread_local cudaError_t last_error;
thread_local LaunchConfiguration pushed;
thread_local bool is_checking;  // an operator runs for its checks and shapes, and must leave memory as it is

std::mutex allocations_lock;
auto& allocations = *new std::map<const char*, Allocation>;  // torch frees memory after static destructors have run

cudaError_t allocate(void** pointer, size_t size, int place) {
  size += 1;  // mmap refuses 0, and an empty tensor may point at the end
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard lock(allocations_lock);
  allocations[static_cast<char*>(*pointer)] = {size, place};
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  std::lock_guard lock(allocations_lock);
  if (auto freed = allocations.extract(static_cast<char*>(pointer))) munmap(pointer, freed.mapped().size);
  return cudaSuccess;
}

int place_of(const void* pointer) {
  std::lock_guard lock(allocations_lock);
  auto found = allocations.upper_bound(static_cast<const char*>(pointer));
  if (found == allocations.begin()) return kPageable;
  --found;
  return pointer < found->first + found->second.size ? found->second.place : kPageable;
}

bool writes(size_t size) { return !is_checking && (has_values || size <= kSmallCopy); }

cudaError_t launch(dim3 grid, dim3 block) {
  stub_counts.kernels++;
  size_t threads = size_t(block.x) * block.y * block.z;
  bool fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 && threads && threads <= 1024;
  return fits ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

cudaError_t wait_for_device() {
  stub_counts.waits++;
  return cudaSuccess;
}

// For entry points whose only work is to fill in an answer.
template <typename Value, typename Given>
cudaError_t answer(Value* out, Given value) {
  *out = Value(value);
  return cudaSuccess;
}

template <typename Handle>
cudaError_t new_handle(Handle* out) { return answer(out, calloc(1, 64)); }

CUresult as_driver(cudaError_t error) { return CUresult(error); }

double& time_of(cudaEvent_t event) { return *reinterpret_cast<double*>(event); }

}  // namespace

extern "C" {

void stub_set_checking(bool on) { is_checking = on; }

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer(value, kH100.count(attribute) ? kH100.at(attribute) : 0);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "Stub H100");
  card->totalGlobalMem = kMemory;
  card->major = kH100.at(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = kH100.at(cudaDevAttrMultiProcessorCount);
  card->warpSize = kH100.at(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = kH100.at(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = kH100.at(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = kH100.at(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = kH100.at(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = kH100.at(cudaDevAttrMaxRegistersPerMultiprocessor);
  card->sharedMemPerBlock = kH100.at(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = kH100.at(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = kH100.at(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = kH100.at(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = kH100.at(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = kH100.at(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = kH100.at(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// Errors

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "an error in the stub driver";
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, current_device); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, kPinned); }
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }
cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) { return answer(unused, *total = kMemory); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  int place = place_of(pointer);
  attributes->type = place == kPageable ? cudaMemoryTypeUnregistered
                     : place == kPinned ? cudaMemoryTypeHost
                                        : cudaMemoryTypeDevice;
  attributes->device = std::max(place, 0);
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  if (writes(size)) memmove(to, from, size);
  // Host code may go on to read this. Zeros are harmless, while what a kernel never wrote could be any size.
  if (is_checking && kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return wait_for_device();
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t) {
  if (writes(size)) memset(pointer, value, size);
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return new_handle(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return new_handle(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return new_handle(event); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return answer(&time_of(event), std::chrono::duration<double, std::milli>(now).count());
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return answer(milliseconds, time_of(end) - time_of(start));
}

// Kernels. nvcc turns `kernel<<<grid, block>>>` into the calls that begin with two underscores.

void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, cudaStream_t stream) {
  pushed = {grid, block, shared_memory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, cudaStream_t* stream) {
  *grid = pushed.grid, *block = pushed.block, *shared_memory = pushed.shared_memory, *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void** kernel, void* function) { return answer(kernel, function); }
cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block) { return launch(grid, block); }

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t) {
  return launch(grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024, attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

// The driver's interface, which Triton uses

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Libraries that carry a runtime of their own, such as cuDNN, then find no device.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NO_DEVICE; }
CUresult cuGetProcAddress(const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  return CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) { return as_driver(cudaDriverGetVersion(version)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return as_driver(answer(device, index)); }
CUresult cuCtxGetDevice(CUdevice* device) { return as_driver(cudaGetDevice(device)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return as_driver(answer(context, &stub_counts)); }
CUresult cuModuleLoad(CUmodule* module, const char*) { return as_driver(new_handle(module)); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return as_driver(new_handle(module)); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return as_driver(new_handle(function)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return as_driver(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0, *is_active = device == current_device;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

// By this Triton refuses a tensor that is not on a device.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(value) = pointer;
  return place_of(reinterpret_cast<void*>(pointer)) == kPageable ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned, CUstream, void**, void**) {
  return as_driver(launch({x, y, z}, {block_x, block_y, block_z}));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return as_driver(launch({config->gridDimX, config->gridDimY, config->gridDimZ},
                          {config->blockDimX, config->blockDimY, config->blockDimZ}));
}

// cuBLAS. Its matmuls are generated, and only count themselves.

int cublasCreate_v2(void** handle) { return new_handle(handle); }
int cublasLtCreate(void** handle) { return new_handle(handle); }
int cublasLtMatmulDescCreate(void** handle) { return new_handle(handle); }
int cublasLtMatrixLayoutCreate(void** handle) { return new_handle(handle); }
int cublasLtMatmulPreferenceCreate(void** handle) { return new_handle(handle); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return answer(found, 1);
}
}
