#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace gemmsmith {

/// A library opened at run time. It stays loaded for the life of the process.
class SharedLibrary {
 public:
  /// Opens a path, or a bare name through the loader's search. On failure `error` gets the loader's reason.
  static std::optional<SharedLibrary> open(const std::filesystem::path& name, std::string* error = nullptr);
  /// The library of that name, if the process has already loaded it.
  static std::optional<SharedLibrary> already_loaded(const char* name);

  /// Sets `function` to the symbol of that name in the library or its dependencies, and says whether there is one.
  template <class Function>
  bool find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(symbol(name));
    return function != nullptr;
  }
  std::filesystem::path path() const;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}
  void* symbol(const char* name) const;
  void* handle_;
};

/// The folders of $GEMMSMITH_LIBRARY_PATH, then those from `add_library_path`, then $CONDA_PREFIX/lib.
std::vector<std::filesystem::path> library_folders();
void add_library_folder(const std::filesystem::path& folder);

}  // namespace gemmsmith
