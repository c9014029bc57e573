// An expert's colour is the same everywhere: in regions, points, lines and bars, on the page and in the
// files.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "apps/lab/engine.hpp"

namespace moekit::app::lab {

/// sRGB, from 0 to 255.
using Colour = std::array<float, 3>;

/// Okabe and Ito's colours for colour-blind readers, with their black lightened to carry an outline.
inline constexpr std::array<Colour, kMostExperts> kPalette = {{{0, 114, 178},
                                                               {230, 159, 0},
                                                               {0, 158, 115},
                                                               {204, 121, 167},
                                                               {86, 180, 233},
                                                               {213, 94, 0},
                                                               {240, 228, 66},
                                                               {64, 64, 64}}};
inline constexpr Colour kWhite = {255, 255, 255};

inline Colour mix(Colour from, const Colour& to, float share) {
  for (size_t i = 0; i < from.size(); ++i) from[i] += share * (to[i] - from[i]);
  return from;
}

/// Darker, so that a thin line shows on the expert's own region.
inline Colour line_colour(const Colour& colour) { return mix(colour, {0, 0, 0}, 0.35F); }

/// The colours of the experts that took a point, in proportion to their weights. White if none did.
inline Colour blend(const std::vector<Choice>& choices) {
  Colour colour = kWhite;
  float total = 0;
  for (const auto& [expert, weight, dropped] : choices) {
    if (dropped) continue;
    total += weight;
    // An expert can choose a point whose weight has underflowed.
    colour = mix(colour, kPalette[expert], total > 0 ? weight / total : 1);
  }
  return colour;
}

inline std::string css(const Colour& colour) {
  return fmt::format("#{:02x}{:02x}{:02x}", std::lround(colour[0]), std::lround(colour[1]),
                     std::lround(colour[2]));
}

}  // namespace moekit::app::lab
