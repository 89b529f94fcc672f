#include "cuda/runtime/disk_cache.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <vector>

#include "core/cache_files.hpp"
#include "core/environment.hpp"
#include "core/fail.hpp"

namespace gemmsmith::cuda {
namespace {

namespace fs = std::filesystem;

// A file is this line, then four fields: the key, the log, the image, and the checksum of all before it.
constexpr std::string_view format_line = "gemmsmith kernel 1\n";
constexpr std::string_view name_prefix = "nvrtc-";
constexpr std::string_view name_suffix = ".kernel";
constexpr auto abandoned_after = std::chrono::minutes(10);

std::string field(std::string_view bytes) { return fmt::format("{}\n{}\n", bytes.size(), bytes); }

std::optional<std::string_view> take_field(std::string_view& rest) {
  std::size_t size = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), size);
  const std::size_t start = end - rest.data() + 1;
  if (error != std::errc() || start >= rest.size() || size >= rest.size() - start) return std::nullopt;
  const std::string_view bytes = rest.substr(start, size);
  rest.remove_prefix(start + size + 1);
  return bytes;
}

std::string key_of(const Compilation& compilation) {
  // The GPU is named and not what was compiled for it, so that a process with no NVRTC finds the entry.
  const auto [capability, through_ptx] = compilation.architecture;
  std::string key = field(compilation.source) + field(fmt::format("sm_{}{}", capability, through_ptx ? " ptx" : ""));
  for (const std::string& option : compilation.options) key += field(option);
  for (const Header& header : compilation.headers) key += field(header.name) + field(header.text);
  return key;
}

std::string file_name(std::string_view compiler) { return fmt::format("{}{}{}", name_prefix, compiler, name_suffix); }

std::vector<fs::path> entries_in(const fs::path& place) {
  std::vector<fs::path> files = files_in(place, name_suffix);
  std::erase_if(files, [](const fs::path& file) { return !file.filename().string().starts_with(name_prefix); });
  return files;
}

std::string encode(std::string_view key, std::string_view log, std::string_view image) {
  const std::string body = std::string(format_line) + field(key) + field(log) + field(image);
  return body + field(digest(body));
}

std::optional<Cubin> read_entry(const fs::path& root, const fs::path& file, std::string_view key) {
  const std::string bytes = read_code(root, file).value_or("");
  std::string_view rest = std::string_view(bytes).substr(std::min(format_line.size(), bytes.size()));
  take_field(rest);
  const auto log = take_field(rest);
  const auto image = take_field(rest);
  if (!log || !image || bytes != encode(key, *log, *image)) return std::nullopt;
  // A file's time is that of its last use, to within an hour.
  std::error_code ignored;
  const auto now = fs::file_time_type::clock::now();
  if (fs::last_write_time(file, ignored) < now - std::chrono::hours(1)) fs::last_write_time(file, now, ignored);
  return Cubin{std::string(*image), std::string(*log), file.stem().string().substr(name_prefix.size())};
}

void remove_abandoned_files(const fs::path& folder) {
  for (const fs::path& file : files_in(folder, ".tmp")) {
    std::error_code error;
    const fs::file_time_type written = fs::last_write_time(file, error);
    if (!error && fs::file_time_type::clock::now() - written > abandoned_after) fs::remove(file, error);
  }
}

}  // namespace

std::optional<DiskCache> DiskCache::standard() {
  // A folder of our own, since old files in it are removed.
  const std::optional<fs::path> root = cache_root();
  return root ? std::optional(DiskCache(*root, *root / "kernels")) : std::nullopt;
}

std::uintmax_t DiskCache::standard_limit() {
  const int mib = environment_number("GEMMSMITH_CACHE_MIB", 0, INT32_MAX, "for 2048 MiB").value_or(2048);
  return static_cast<std::uintmax_t>(mib) << 20;
}

std::optional<fs::path> DiskCache::open_folder() const { return open_to_all(root_, folder_); }

std::optional<Cubin> DiskCache::find(const Compilation& compilation, std::string_view compiler,
                                     int driver_version) const {
  const std::string key = key_of(compilation);
  const fs::path place = folder_ / digest(key);
  if (!compiler.empty()) return read_entry(root_, place / file_name(compiler), key);
  for (const fs::path& file : entries_in(place)) {
    if (auto cubin = read_entry(root_, file, key); cubin && cubin->loads_on(driver_version)) return cubin;
  }
  return std::nullopt;
}

void DiskCache::store(const Compilation& compilation, const Cubin& cubin) const {
  if (open_folder()) return;
  const std::string key = key_of(compilation);
  remove_abandoned_files(folder_);
  write_whole(folder_ / digest(key) / file_name(cubin.compiler), encode(key, cubin.log, cubin.image), folder_);
}

void DiskCache::shrink_to(std::uintmax_t bytes) const {
  struct Entry {
    fs::file_time_type used;
    std::uintmax_t size;
    fs::path file;
  };
  if (open_folder()) return;
  std::vector<Entry> entries;
  std::uintmax_t total = 0;
  std::error_code error;
  for (const fs::path& place : files_in(folder_, "")) {
    for (fs::path& file : entries_in(place)) {
      const std::uintmax_t size = fs::file_size(file, error);
      if (error) continue;
      total += size;
      entries.push_back({fs::last_write_time(file, error), size, std::move(file)});
    }
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (auto entry = entries.begin(); total > bytes; total -= entry++->size) {
    fs::remove(entry->file, error);
    rmdir(entry->file.parent_path().c_str());  // It fails unless the folder is empty.
  }
}

}  // namespace gemmsmith::cuda
