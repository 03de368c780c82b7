// A stand-in for the CUDA driver, for tests on machines without a GPU. It executes the committed PTX.
//
// It is harsher than a GPU: every access is checked for bounds, alignment and races in shared memory, new memory is
// poisoned, device addresses cannot be dereferenced, and a stream does nothing until it is waited for.
//
// FAKE_CUDA_VERSION, FAKE_CUDA_DEVICES, FAKE_CUDA_MEMORY (bytes) and FAKE_CUDA_STATUS (of cuInit) set what it reports.
// With FAKE_CUDA_WAITS, only that many waits take effect, as if the caller had left out the rest.

#include <mutex>
#include <string>

#include "grid.h"
#include "instructions.h"

namespace {

#include KERNELS

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

std::mutex driver;
std::string loaded_ptx;
std::map<char*, size_t> pinned;
std::map<void*, std::vector<std::function<void()>>> streams = {{nullptr, {}}};
// Far above any host address.
Address next_address = 0x0123ull << 48;
size_t allocated = 0;
int allocation_calls = 0;
bool is_full = false;
thread_local int contexts = 0;

long long setting(const char* name, long long otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }

void check_pinned(const void* host, size_t size) {
  auto after = pinned.upper_bound((char*)host);
  if (after == pinned.begin() || (char*)host + size > (--after)->first + after->second) fault("transfer of memory that is not pinned", (Address)host);
}

int enqueue(void* stream, std::function<void()> work) {
  if (!streams.count(stream)) return INVALID_VALUE;
  streams[stream].push_back(work);
  return SUCCESS;
}

}  // namespace

#define IN_CONTEXT                  \
  std::lock_guard lock(driver);     \
  if (contexts == 0) return INVALID_CONTEXT

extern "C" {

// For tests: the instructions executed, how often memory or a stream was asked for, and a card on which a framework's
// cache holds all the rest.
uint64_t fake_cuda_instructions() { return instructions; }
int fake_cuda_allocations() { return allocation_calls; }
void fake_cuda_set_full(int full) { is_full = full; }

int cuInit(unsigned) { return setting("FAKE_CUDA_DEVICES", 1) ? setting("FAKE_CUDA_STATUS", SUCCESS) : NO_DEVICE; }
int cuGetErrorName(int status, const char** name) { return (*name = status == 46 ? "CUDA_ERROR_DEVICE_UNAVAILABLE" : nullptr) ? SUCCESS : INVALID_VALUE; }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_CUDA_VERSION", 12040), SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = setting("FAKE_CUDA_DEVICES", 1), SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &driver, SUCCESS; }
int cuCtxPushCurrent_v2(void* context) { return context == &driver ? contexts++, SUCCESS : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void**) { return contexts-- > 0 ? SUCCESS : (fault("no context to pop", 0), 0); }

int cuModuleLoadData(void** module, const char* ptx) {
  IN_CONTEXT;
  if (is_full) return OUT_OF_MEMORY;
  loaded_ptx = ptx;
  return *module = &allocations, SUCCESS;
}

int cuModuleGetFunction(void** function, void*, const char* name) {
  IN_CONTEXT;
  if (!kernels.count(name) || loaded_ptx.find(std::string(".entry ") + name + "(") == std::string::npos) return NOT_FOUND;
  return *function = (void*)kernels.at(name), SUCCESS;
}

int cuMemAlloc_v2(Address* address, size_t size) {
  IN_CONTEXT;
  if (size == 0) return INVALID_VALUE;
  allocation_calls++;
  if (is_full || allocated + size > (size_t)setting("FAKE_CUDA_MEMORY", 1 << 30)) return OUT_OF_MEMORY;
  allocations[*address = next_address].assign(size, (char)0xa5);
  next_address += (size / 256 + 64) * 256, allocated += size;
  return SUCCESS;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  IN_CONTEXT;
  *total = setting("FAKE_CUDA_MEMORY", 1 << 30);
  return *free = *total - allocated, SUCCESS;
}

int cuMemFree_v2(Address address) {
  IN_CONTEXT;
  if (!allocations.count(address)) fault("free of what was not allocated", address);
  allocated -= allocations[address].size();
  return allocations.erase(address), SUCCESS;
}

int cuMemHostAlloc(void** host, size_t size, unsigned) {
  IN_CONTEXT;
  allocation_calls++;
  pinned[(char*)(*host = memset(malloc(size), 0x5a, size))] = size;
  return SUCCESS;
}

int cuMemFreeHost(void* host) {
  IN_CONTEXT;
  if (!pinned.erase((char*)host)) fault("free of what was not pinned", (Address)host);
  return free(host), SUCCESS;
}

int cuStreamCreate(void** stream, unsigned) {
  IN_CONTEXT;
  allocation_calls++;
  return streams[*stream = new char], SUCCESS;
}

int cuStreamSynchronize(void* stream) {
  IN_CONTEXT;
  if (!streams.count(stream)) return INVALID_VALUE;
  static size_t waits = 0;
  if (waits++ >= setting("FAKE_CUDA_WAITS", 1 << 30)) return SUCCESS;
  for (auto& work : streams[stream]) work();
  return streams[stream].clear(), SUCCESS;
}

int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t size, void* stream) {
  IN_CONTEXT;
  return enqueue(stream, [=] { check_pinned(from, size), memcpy(resolve(to, size, 1), from, size); });
}

int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t size, void* stream) {
  IN_CONTEXT;
  return enqueue(stream, [=] { check_pinned(to, size), memcpy(to, resolve(from, size, 1), size); });
}

int cuLaunchKernel(void* function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned, unsigned, unsigned, void* stream, void** parameters, void**) {
  IN_CONTEXT;
  if (!function || blocks == 0 || y * z != 1 || threads != THREADS) return INVALID_VALUE;
  Address table = *(Address*)parameters[0], flags = *(Address*)parameters[2];
  unsigned entries = *(unsigned*)parameters[1];
  return enqueue(stream, [=] { run_grid((Kernel)function, blocks, table, entries, flags); });
}

}  // extern "C"
