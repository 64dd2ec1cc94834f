#ifndef FARSTEP_CLIENT_PYTHON_LAYOUTS_H_
#define FARSTEP_CLIENT_PYTHON_LAYOUTS_H_

#include <nanobind/nanobind.h>

namespace farstep::python {

// Adds the enums that name a tensor's state, and what common/protocol/state_layout.h knows of it.
void BindLayouts(nanobind::module_& module);

}  // namespace farstep::python

#endif  // FARSTEP_CLIENT_PYTHON_LAYOUTS_H_
