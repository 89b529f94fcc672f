// Finds the recipe of a call from Python's own constants, without writing its text again.

#include <unordered_map>

#include "bindings.hpp"
#include "gemmsmith/work.hpp"

namespace gemmsmith::python {
namespace {

constexpr std::size_t most_remembered = 4096;

struct Known {
  nb::object write;
  nb::tuple constants;
  nb::object recipe;
};

/// 1 and True are not, since only one of them may be refused.
bool are_same(PyObject* left, PyObject* right) {
  return left == right || (Py_TYPE(left) == Py_TYPE(right) && nb::handle(left).equal(nb::handle(right)));
}

nb::object written(nb::handle write, const nb::tuple& constants) {
  const nb::bytes text(write(*constants).attr("encode")("utf-8", "backslashreplace"));
  return nb::cast(Recipe({text.c_str(), text.size()}));
}

}  // namespace

nb::object recipe_of(nb::handle write, const nb::tuple& constants) {
  // Guarded by the GIL, and never destroyed, because that would happen after the interpreter has gone.
  static auto& known = *new std::unordered_map<Py_hash_t, Known>;
  const Py_hash_t hash = PyObject_Hash(constants.ptr());
  if (hash == -1) {  // Perhaps a constant is a list.
    PyErr_Clear();
    return written(write, constants);
  }
  const Py_hash_t key = hash ^ PyObject_Hash(write.ptr());
  if (const auto found = known.find(key); found != known.end()) {
    const Known own = found->second;  // A comparison may run code that changes the map.
    bool is_same = own.write.is(write) && own.constants.size() == constants.size();
    for (std::size_t i = 0; is_same && i < constants.size(); ++i)
      is_same = are_same(PyTuple_GET_ITEM(own.constants.ptr(), i), PyTuple_GET_ITEM(constants.ptr(), i));
    if (is_same) return own.recipe;
  }
  nb::object recipe = written(write, constants);
  if (known.size() == most_remembered) known.clear();
  known.insert_or_assign(key, Known{nb::borrow(write), constants, recipe});
  return recipe;
}

}  // namespace gemmsmith::python
