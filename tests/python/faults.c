// Preloaded into mapc to make one call to storage go wrong.
//   FAULT_AT=N      the Nth call that changes storage fails with FAULT_ERRNO, or raises FAULT_SIGNAL
//   FAULT_CALL=name only calls of that name count
//   FAULT_SHORT=1   every read and write moves at most 1,000 bytes
//   FAULT_NO_SWAP=1 the file system cannot exchange two names
//   FAULT_FREE_BLOCKS=N  the disk reports that much room
// When the fault has struck, it creates the file FAULT_MARK.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

static int calls;
static int setting(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static size_t some(size_t size) { return setting("FAULT_SHORT") && size > 1000 ? 1000 : size; }

static int strikes(const char* name) {
  if (getenv("FAULT_CALL") && strcmp(name, getenv("FAULT_CALL"))) return 0;
  if (__atomic_add_fetch(&calls, 1, __ATOMIC_SEQ_CST) != setting("FAULT_AT")) return 0;
  close(open(getenv("FAULT_MARK"), O_CREAT, 0600));
  if (setting("FAULT_SIGNAL")) return kill(getpid(), setting("FAULT_SIGNAL")), usleep(50000), 0;
  return errno = setting("FAULT_ERRNO"), 1;
}

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t pread64(int file, void* bytes, size_t size, off64_t at) { return NEXT(pread64)(file, bytes, some(size), at); }
ssize_t pwrite64(int file, const void* bytes, size_t size, off64_t at) { return strikes("write") ? -1 : NEXT(pwrite64)(file, bytes, some(size), at); }
int fsync(int file) { return strikes("sync") ? -1 : NEXT(fsync)(file); }
int ftruncate64(int file, off64_t size) { return strikes("resize") ? -1 : NEXT(ftruncate64)(file, size); }
int mkdir(const char* path, mode_t mode) { return strikes("mkdir") ? -1 : NEXT(mkdir)(path, mode); }
int rename(const char* from, const char* to) { return strikes("rename") ? -1 : NEXT(rename)(from, to); }

ssize_t write(int file, const void* bytes, size_t size) {
  // Pipes and terminals cannot seek.
  return file > 2 && lseek(file, 0, SEEK_CUR) >= 0 && strikes("write") ? -1 : NEXT(write)(file, bytes, size);
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  if (setting("FAULT_NO_SWAP")) return errno = EINVAL, -1;
  return strikes("rename") ? -1 : NEXT(renameat2)(from_folder, from, to_folder, to, flags);
}

int statvfs64(const char* path, struct statvfs64* disk) {
  int result = NEXT(statvfs64)(path, disk);
  if (getenv("FAULT_FREE_BLOCKS")) disk->f_bavail = setting("FAULT_FREE_BLOCKS");
  return result;
}
