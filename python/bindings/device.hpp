#pragma once

#include "arrays.hpp"

namespace moekit::python {

/// A context, and the framework's allocator for its workspaces.
struct Device {
  Context context;
  nb::callable allocate;

  /// Lets other Python threads run during `call(workspace)`. On a GPU the allocator reuses the workspace only
  /// for later work on the same stream.
  template <class Call>
  void run(size_t workspace_bytes, Call call) {
    const MaybeArray memory = workspace_bytes > 0 ? nb::cast<Array>(allocate(workspace_bytes)) : MaybeArray();
    const Workspace workspace = bytes(memory);
    const nb::gil_scoped_release unlocked;
    call(workspace);
  }
};

void bind_routing(nb::class_<Device>& device);
void bind_experts(nb::class_<Device>& device);
void bind_reference(nb::module_& module);
void bind_files(nb::module_& module);

}  // namespace moekit::python
