#pragma once

// What the process is told, and given, from outside.

#include <optional>
#include <string>
#include <string_view>

namespace gemmsmith {

/// An environment variable's value, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

/// The same as a whole number. The error for any other value ends with what leaving it unset means.
std::optional<int> environment_number(const char* name, int least, int most, std::string_view if_unset);

/// How many CPUs this thread may run on.
int usable_cpus();

}  // namespace gemmsmith
