#include "core/cache_files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <random>

#include "core/environment.hpp"

namespace gemmsmith {
namespace {

namespace fs = std::filesystem;

constexpr off_t largest_code = 64 << 20;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

File open_file(const fs::path& path, int flags, const char* mode) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0664);
  return File(descriptor < 0 ? nullptr : fdopen(descriptor, mode));
}

bool anyone_may_write(const fs::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && (status.st_mode & S_IWOTH) != 0;
}

void make_folders(const fs::path& folder) {
  fs::path made;
  for (const fs::path& name : folder) mkdir((made /= name).c_str(), 0775);
}

}  // namespace

std::optional<fs::path> cache_root() {
  if (const auto chosen = environment("GEMMSMITH_CACHE_DIR")) return *chosen;
  if (const auto caches = environment("XDG_CACHE_HOME")) return fs::path(*caches) / "gemmsmith";
  if (const auto home = environment("HOME")) return fs::path(*home) / ".cache/gemmsmith";
  return std::nullopt;
}

std::string digest(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return fmt::format("{:016x}", hash);
}

std::vector<fs::path> files_in(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().extension() == extension) files.push_back(entry->path());
  }
  std::ranges::sort(files);
  return files;
}

std::optional<fs::path> open_to_all(const fs::path& root, fs::path folder) {
  for (; !anyone_may_write(folder); folder = folder.parent_path()) {
    if (folder / "" == root / "" || !folder.has_relative_path()) return std::nullopt;
  }
  return folder;
}

std::optional<std::string> read_code(const fs::path& root, const fs::path& file) {
  // The checks are of the file that was opened, whatever has been renamed since. A pipe must not block.
  const File opened = open_file(file, O_RDONLY | O_NONBLOCK, "rb");
  struct stat status{};
  if (!opened || fstat(fileno(opened.get()), &status) != 0) return std::nullopt;
  if (!S_ISREG(status.st_mode) || (status.st_mode & S_IWOTH) != 0 || status.st_size > largest_code) return std::nullopt;
  if (open_to_all(root, file.parent_path())) return std::nullopt;
  if (status.st_uid != geteuid() && status.st_uid != 0) {
    std::error_code error;
    if (open_to_all("/", fs::absolute(file, error)) || open_to_all("/", fs::canonical(file, error)))
      return std::nullopt;
  }
  std::string bytes(status.st_size, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), opened.get()));
  return bytes;
}

bool write_whole(const fs::path& file, std::string_view bytes, const fs::path& staging) {
  make_folders(file.parent_path());
  std::random_device random;
  const fs::path temporary = staging / fmt::format("{:08x}{:08x}.tmp", random(), random());
  File opened = open_file(temporary, O_WRONLY | O_CREAT | O_EXCL, "wb");
  if (!opened) return false;
  const bool is_written = std::fwrite(bytes.data(), 1, bytes.size(), opened.get()) == bytes.size();
  if (std::fclose(opened.release()) == 0 && is_written && std::rename(temporary.c_str(), file.c_str()) == 0)
    return true;
  std::remove(temporary.c_str());
  return false;
}

}  // namespace gemmsmith
