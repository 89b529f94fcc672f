#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/system.hpp"

namespace gemmsmith::python {

namespace nb = nanobind;

/// Runs Python's handlers of pending signals, and throws what they raise. Only the main thread has any.
void handle_signals();

/// Releases the GIL for a call of the engine, which Ctrl-C can still interrupt on the CPU.
struct Unlocked {
  nb::gil_scoped_release released;
  InterruptCheck interrupts{handle_signals};
};

/// None, or a pair of integers that Python has checked.
std::optional<Block> read_block(nb::handle block);

/// The `Recipe` whose text is `write(*constants)`, which is called only for new constants.
nb::object recipe_of(nb::handle write, const nb::tuple& constants);

void bind_buffer(nb::module_& module);
void bind_deployment(nb::module_& module);
void bind_epilogue(nb::module_& module);
void bind_recipes(nb::module_& module);
void bind_running(nb::module_& module);
void bind_tuning(nb::module_& module);

}  // namespace gemmsmith::python
