#include "core/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <mutex>
#include <sstream>

#include "core/environment.hpp"
#include "core/mutex.hpp"

namespace gemmsmith {
namespace {

Mutex folders_mutex;

std::vector<std::filesystem::path>& added_folders() {
  static std::vector<std::filesystem::path> folders;
  return folders;
}

}  // namespace

std::optional<SharedLibrary> SharedLibrary::open(const std::filesystem::path& name, std::string* error) {
  if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
  const char* reason = dlerror();
  if (error != nullptr && reason != nullptr) *error = reason;
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::already_loaded(const char* name) {
  if (void* handle = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return SharedLibrary(handle);
  return std::nullopt;
}

void* SharedLibrary::symbol(const char* name) const { return dlsym(handle_, name); }

std::filesystem::path SharedLibrary::path() const {
  const link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

std::vector<std::filesystem::path> library_folders() {
  std::vector<std::filesystem::path> folders;
  std::istringstream listed(environment("GEMMSMITH_LIBRARY_PATH").value_or(""));
  for (std::string folder; std::getline(listed, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  const std::lock_guard lock(folders_mutex);
  folders.insert(folders.end(), added_folders().begin(), added_folders().end());
  if (const auto conda = environment("CONDA_PREFIX")) folders.push_back(std::filesystem::path(*conda) / "lib");
  return folders;
}

void add_library_folder(const std::filesystem::path& folder) {
  const std::lock_guard lock(folders_mutex);
  if (std::ranges::count(added_folders(), folder) == 0) added_folders().push_back(folder);
}

}  // namespace gemmsmith
