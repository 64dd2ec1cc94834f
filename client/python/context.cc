#include "client/python/context.h"

namespace farstep::python {
namespace {

namespace nb = nanobind;

// The generator yields once, and swallows no exception.
struct Context {
  void Resume() const {
    const nb::object yielded = nb::steal(PyIter_Next(generator.ptr()));
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  }

  void Exit(const nb::args& exception) const {
    if (exception[1].is_none()) {
      Resume();
    } else {
      generator.attr("throw")(exception[1]);
    }
  }

  nb::object generator;
};

}  // namespace

void BindContext(nb::module_& module) {
  nb::class_<Context>(module, "Context")
      .def(nb::init<nb::object>())
      .def("__enter__", &Context::Resume)
      .def("__exit__", &Context::Exit);
}

}  // namespace farstep::python
