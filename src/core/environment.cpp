#include "core/environment.hpp"

#include <sched.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <thread>

#include "core/fail.hpp"

namespace gemmsmith {

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> environment_number(const char* name, int least, int most, std::string_view if_unset) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), number);
  if (error != std::errc() || end != text->data() + text->size() || number < least || number > most) {
    fail("{} is {}, but it must be a whole number from {} to {}. Unset it {}.", name, quoted_text(*text), least, most,
         if_unset);
  }
  return number;
}

int usable_cpus() {
  cpu_set_t mask;
  const bool known = sched_getaffinity(0, sizeof mask, &mask) == 0;
  return std::max(known ? CPU_COUNT(&mask) : static_cast<int>(std::thread::hardware_concurrency()), 1);
}

}  // namespace gemmsmith
