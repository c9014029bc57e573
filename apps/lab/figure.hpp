#pragma once

#include "apps/lab/scene.hpp"

namespace moekit::app::lab {

/// One SVG file that needs no other: the plane, the load bars and the loss curves.
std::string figure(const Scene& scene, const std::vector<Measures>& history);

}  // namespace moekit::app::lab
