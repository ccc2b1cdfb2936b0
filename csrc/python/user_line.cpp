#include "python/user_line.h"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <unordered_set>

namespace kiln {
namespace {

namespace py = pybind11;

// Protected by the GIL, and never destroyed.
struct State {
  std::vector<std::string> hidden;
  std::vector<std::string> libraries;
  std::unordered_set<std::string> lines;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

bool is_in(const std::vector<std::string>& folders, const std::string& file) {
  return std::ranges::any_of(folders,
                             [&](const std::string& folder) { return file.starts_with(folder); });
}

template <typename Object>
py::object owned(Object* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

}  // namespace

void set_foreign_folders(std::vector<std::string> hidden, std::vector<std::string> libraries) {
  state().hidden = std::move(hidden);
  state().libraries = std::move(libraries);
}

std::string_view user_line() {
  if (Py_IsInitialized() == 0) return {};
  const py::gil_scoped_acquire gil;
  std::string user;
  std::string library;
  for (py::object held = owned(PyThreadState_GetFrame(PyThreadState_Get()));
       held && user.empty();) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const py::object name = owned(PyFrame_GetCode(frame)).attr("co_filename");
    // A file's name need not be valid Unicode.
    const auto file = owned(PyUnicode_AsEncodedString(name.ptr(), "utf-8", "backslashreplace"))
                          .cast<std::string>();
    const std::string line = file + ':' + std::to_string(PyFrame_GetLineNumber(frame));
    if (!is_in(state().hidden, file)) {
      if (!is_in(state().libraries, file))
        user = line;
      else if (library.empty())
        library = line.substr(line.rfind('/') + 1);
    }
    held = owned(PyFrame_GetBack(frame));
  }
  const bool has_both = !user.empty() && !library.empty();
  return *state().lines.insert(has_both ? user + " (in " + library + ')' : user + library).first;
}

}  // namespace kiln
