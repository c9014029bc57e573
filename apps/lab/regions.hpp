// How the router divides the plane, from the layer's own logits and probabilities.
#pragma once

#include "apps/lab/colours.hpp"

namespace moekit::app::lab {

/// Every expert's probability at each point, best first.
Routed probabilities(LayerStorage weights, const Points& points, Engine& engine);

struct Regions {
  static constexpr int kSide = 128;

  /// At grid_points(kSide): the first choice's colour, which fades as the second's probability nears its own.
  std::vector<Colour> colours;
  /// For each expert, the polygon in which it is the first choice. It may be empty.
  std::vector<Points> cells;
};

Regions regions_of(const LayerStorage& weights, Engine& engine);

/// The colours alone, as a data URL.
std::string image_url(const Regions& regions);
/// A PNG file of the colours and the cells' borders.
std::string png_with_borders(const Regions& regions);

}  // namespace moekit::app::lab
