#ifndef FARSTEP_CLIENT_PYTHON_WRITER_H_
#define FARSTEP_CLIENT_PYTHON_WRITER_H_

#include <nanobind/nanobind.h>

namespace farstep::python {

// Adds write_checkpoint, which makes a checkpoint of state that no server holds.
void BindWriter(nanobind::module_& module);

}  // namespace farstep::python

#endif  // FARSTEP_CLIENT_PYTHON_WRITER_H_
