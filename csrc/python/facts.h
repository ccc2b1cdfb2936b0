// A flat list of checks, which follows a function's references and tests that they are unchanged.
#pragma once

#include <ATen/core/TensorBody.h>
#include <pybind11/pybind11.h>

#include <span>
#include <vector>

namespace kiln {

class Facts {
 public:
  // The objects that one call found, by their facts' indices.
  class Found {
   public:
    Found() = default;
    ~Found();
    Found(const Found&) = delete;
    Found& operator=(const Found&) = delete;

    PyObject* operator[](size_t fact) const { return objects_[fact]; }
    void forget(size_t fact) { Py_SETREF(objects_[fact], Py_NewRef(Py_None)); }
    size_t size() const { return objects_.size(); }

   private:
    friend class Facts;
    c10::SmallVector<PyObject*, 32> objects_;  // each is a reference
  };

  // Tuples of a parent's index, an access, its key, a test and what it expects. They are borrowed:
  // the collector cannot see references from here.
  explicit Facts(const pybind11::list& rows);

  // If a fact fails, it is the first one that is missing from `found`.
  bool check(std::span<PyObject* const> roots, Found& found) const;
  // Whether a tensor that once passed its test still has that layout, ignoring its autograd state.
  bool has_same_layout(size_t fact, const Found& found) const;
  // Puts `value` in the place where the fact's object was found.
  void assign(size_t index, const Found& found, PyObject* value) const;

 private:
  // These two have counterparts in torch_kiln/_replay/facts.py, which says what they mean.
  enum class Access : uint8_t {
    Root,
    Given,
    Item,
    NextKey,
    NextValue,
    Index,
    Attribute,
    Namespace,
    Cell,
    Gradient,
    Hooks,
    AccumulationHooks,
    Self,
    Call
  };
  enum class Test : uint8_t { Any, Is, Equal, Type, Sized, Code, Same, Tensor, Contents, Ambient };

  struct Fact {
    int32_t parent;
    Access access;
    Test test;
    int32_t position;  // a key that is an index; for a dict's value, the fact of its key
    int64_t number;    // a length, or the index of another fact
    PyObject* key;
    PyObject* expected;
    std::vector<int64_t> words;  // a tensor's layout, or the thread's state
    // Only for prefetching, since the objects may be gone. The GIL protects them.
    mutable std::array<const void*, 2> last_seen{};
  };

  // The position that the facts about a dict's entries have reached.
  struct Cursor {
    int32_t dict;
    Py_ssize_t position = 0;
    PyObject* value = nullptr;
  };
  using Cursors = c10::SmallVector<Cursor, 8>;

  static PyObject* follow(const Fact& fact, PyObject* parent, Cursors& cursors);
  static bool passes(const Fact& fact, PyObject* object, const Found& found);

  std::vector<Fact> facts_;
};

void bind_facts(pybind11::module_& module);

}  // namespace kiln
