// A stand-in for the CUDA driver, for tests on machines without a GPU. It runs the real kernel's source.
//
// It is harsher than a GPU: every access is checked for bounds and alignment, new memory is poisoned, device
// addresses cannot be dereferenced, and a stream does nothing until it is waited for.
//
// FAKE_CUDA_VERSION, FAKE_CUDA_DEVICES, FAKE_CUDA_MEMORY (bytes) and FAKE_CUDA_STATUS (of cuInit) set what it reports.
// With FAKE_CUDA_WAITS, only that many waits take effect, as if the caller had left out the rest.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

using Address = unsigned long long;
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

std::mutex driver;
std::map<Address, std::vector<char>> allocations;
std::map<char*, size_t> pinned;
std::map<void*, std::vector<std::function<void()>>> streams = {{nullptr, {}}};
// Far above any host address.
Address next_address = 0x0123ull << 48;
size_t allocated = 0;
int allocation_calls = 0;
bool is_full = false;
thread_local int contexts = 0;

long long setting(const char* name, long long otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }

[[noreturn]] void fault(const char* what, Address address) {
  fprintf(stderr, "fake CUDA: %s at %#llx\n", what, address);
  abort();
}

char* resolve(Address address, size_t size, size_t alignment) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin() || address + size > (--after)->first + after->second.size()) fault("access out of bounds", address);
  if (address % alignment) fault("misaligned access", address);
  return after->second.data() + (address - after->first);
}

void check_pinned(const void* host, size_t size) {
  auto after = pinned.upper_bound((char*)host);
  if (after == pinned.begin() || (char*)host + size > (--after)->first + after->second) fault("transfer of memory that is not pinned", (Address)host);
}

// What the kernel's source needs in order to be C++.
struct { unsigned x; } threadIdx, blockIdx;
template <class T> T load(Address address) { T value; memcpy(&value, resolve(address, sizeof(T), sizeof(T)), sizeof(T)); return value; }
template <class T> void store(Address address, T value) { memcpy(resolve(address, sizeof(T), sizeof(T)), &value, sizeof(T)); }
float half_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short nearest_half(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned __umulhi(unsigned a, unsigned b) { return (Address)a * b >> 32; }
void __syncthreads();

}  // namespace

#define HOST_DOUBLE
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#include KERNEL_SOURCE

namespace {

// A block's threads are fibers, each run as far as its next barrier in turn.
struct Fiber {
  jmp_buf resume;
  bool is_done;
  char stack[64 << 10];
} fibers[THREADS];
jmp_buf scheduler;
std::function<void()> kernel_call;

void __syncthreads() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    fibers[threadIdx.x].is_done = true;
    __syncthreads();
    fibers[threadIdx.x].is_done = false;
    kernel_call();
  }
}

void resume_fiber() {
  if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x].resume, 1);
}

void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibers[threadIdx.x].stack, 0, sizeof(Fiber::stack)};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

using Kernel = void (*)(const Entry*, u32, u64);
const std::map<std::string, Kernel> kernels = {
    {"copy", copy}, {"compare", compare}, {"convert", convert}, {"convert_wide", convert_wide},
    {"convert_double", convert_double}, {"transpose", transpose}, {"transpose_wide", transpose_wide},
};
std::string loaded_ptx;

void run_grid(Kernel kernel, unsigned blocks, Address table, unsigned entries, Address flags) {
  static bool are_started = false;
  for (threadIdx.x = 0; !are_started && threadIdx.x < THREADS; threadIdx.x++) start_fiber();
  are_started = true;
  const Entry* host_table = (const Entry*)resolve(table, entries * sizeof(Entry), alignof(Entry));
  kernel_call = [=] { kernel(host_table, entries, flags); };
  // Backwards, since nothing may depend on the order.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    for (unsigned done = 0; done < THREADS;) {
      for (done = 0, threadIdx.x = THREADS; threadIdx.x-- > 0;) resume_fiber(), done += fibers[threadIdx.x].is_done;
      if (done % THREADS) fault("a barrier that only some threads reach", blockIdx.x);
    }
  }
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

// For tests: how often memory or a stream was asked for, and a card on which a framework's cache holds all the rest.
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
