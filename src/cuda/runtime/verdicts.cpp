#include "cuda/runtime/verdicts.hpp"

#include <fstream>

#include "core/cache_files.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace gemmsmith::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view verdict_suffix = ".forms";

/// Drivers for one version of CUDA differ in this. It is empty where the kernel's module does not say.
std::string driver_release() {
  std::string release;
  std::ifstream("/sys/module/nvidia/version") >> release;
  return release;
}

std::string subject_of(const Gpu& gpu) {
  std::string code;
  for (const Header& header : device_headers()) code += header.text;
  return fmt::format("gemmsmith verdict 1\ngemmsmith {} {}\nGPU {}, {} as {}\ndriver {} {}\n", GEMMSMITH_VERSION,
                     digest(code), gpu.name, gpu.hardware.name(), gpu.target.name(), driver().version,
                     driver_release());
}

fs::path verdict_folder(const fs::path& root, std::string_view subject) { return root / "verified" / digest(subject); }

fs::path verdict_file(const fs::path& folder) {
  return folder / fmt::format("nvrtc-{}{}", nvrtc().version, verdict_suffix);
}

std::string line_of(Form form) { return fmt::format("form {}\n", name_of(form)); }

}  // namespace

unsigned read_verdict(const Gpu& gpu) {
  const std::vector<Form> forms = forms_of(gpu.target);
  const std::optional<fs::path> root = cache_root();
  if (forms.empty() || !root) return 0;
  const std::string subject = subject_of(gpu);
  const fs::path folder = verdict_folder(*root, subject);
  // Nothing else has NVRTC loaded this early.
  if (files_in(folder, verdict_suffix).empty()) return 0;
  const std::string text = read_code(*root, verdict_file(folder)).value_or("");
  unsigned proven = 0;
  for (const Form form : forms) {
    if (text.starts_with(subject) && text.find("\n" + line_of(form)) != std::string::npos) proven |= bit_of(form);
  }
  return proven;
}

fs::path write_verdict(const Gpu& gpu, std::span<const Form> proven) {
  const std::optional<fs::path> root = cache_root();
  if (!root) fail<Error>("there is no folder for the verdict. Set GEMMSMITH_CACHE_DIR.");
  std::string text = subject_of(gpu);
  const fs::path file = verdict_file(verdict_folder(*root, text));
  for (const Form form : proven) text += line_of(form);
  if (!write_whole(file, text, file.parent_path()) || read_code(*root, file) != text) {
    fail<Error>(
        "the verdict cannot be kept in {}. Set GEMMSMITH_CACHE_DIR to a folder that you may write and others may not.",
        root->string());
  }
  return file;
}

}  // namespace gemmsmith::cuda
