#ifndef FARSTEP_CLIENT_PYTHON_READER_H_
#define FARSTEP_CLIENT_PYTHON_READER_H_

#include <nanobind/nanobind.h>

namespace farstep::python {

// Adds farstep/reader.h.
void BindReader(nanobind::module_& module);

}  // namespace farstep::python

#endif  // FARSTEP_CLIENT_PYTHON_READER_H_
