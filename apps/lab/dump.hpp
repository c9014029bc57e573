#pragma once

#include <filesystem>

#include "apps/lab/scene.hpp"

namespace moekit::app::lab {

/// Makes the folder if need be, and throws if the files could not be written there.
void prepare_folder(const std::filesystem::path& folder);

/// Writes the files of docs/lab.md. None replaces an older one until all are written.
void dump(const std::filesystem::path& folder, const Scene& scene, const std::vector<Measures>& history);

}  // namespace moekit::app::lab
