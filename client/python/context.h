// farstep._native.Context: a context manager made from a generator, as by contextlib.
//
// Python raises KeyboardInterrupt only while it runs Python code. contextlib's `__enter__` and
// `__exit__` are such code, so an interrupt there skips the generator's clean-up until the garbage
// collector comes. Here no Python code lies between the generator's `yield` and the `with` block.

#ifndef FARSTEP_CLIENT_PYTHON_CONTEXT_H_
#define FARSTEP_CLIENT_PYTHON_CONTEXT_H_

#include <nanobind/nanobind.h>

namespace farstep::python {

void BindContext(nanobind::module_& module);

}  // namespace farstep::python

#endif  // FARSTEP_CLIENT_PYTHON_CONTEXT_H_
