// Sends reads of the driver's files to the tree that ../../host.py wrote.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <cstdarg>
#include <cstdio>
#include <string_view>

#include "card.h"

namespace {
constexpr std::string_view PREFIXES[] = {
    "/dev/kmsg",
    "/dev/nvidia",
    "/proc/devices",
    "/proc/driver/nvidia",
    "/sys/bus/pci/devices",
    "/sys/devices/pci0000:e0",
    "/sys/module/nvidia",
    "/usr/lib/x86_64-linux-gnu/libcuda.so",
    "/usr/lib/aarch64-linux-gnu/libcuda.so",
};

// It must not allocate: nvcc's allocator reads a link while it starts.
struct Redirected {
  char buffer[PATH_MAX];
  const char* path;

  explicit Redirected(const char* asked) : path(asked) {
    const char* hosts = getenv("SIMCARD_HOSTS");
    for (std::string_view prefix : PREFIXES)
      if (hosts && std::string_view(asked).starts_with(prefix)) {
        snprintf(buffer, sizeof buffer, "%s/%d%s", hosts, installed_cards(), asked);
        path = buffer;
      }
  }
};
}  // namespace

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  return openat64(AT_FDCWD, Redirected(path).path, flags, mode);
}
FILE* fopen64(const char* path, const char* mode) {
  static auto real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  return real(Redirected(path).path, mode);
}
int stat64(const char* path, struct stat64* out) noexcept {
  return fstatat64(AT_FDCWD, Redirected(path).path, out, 0);
}
int lstat64(const char* path, struct stat64* out) noexcept {
  return fstatat64(AT_FDCWD, Redirected(path).path, out, AT_SYMLINK_NOFOLLOW);
}
ssize_t readlink(const char* path, char* out, size_t size) noexcept {
  return readlinkat(AT_FDCWD, Redirected(path).path, out, size);
}
DIR* opendir(const char* path) {
  int descriptor = open64(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return descriptor < 0 ? nullptr : fdopendir(descriptor);
}
