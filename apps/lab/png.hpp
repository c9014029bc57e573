#pragma once

#include "apps/lab/colours.hpp"

namespace moekit::app::lab {

/// The file of a square image, from its rows, top first.
std::string png(const std::vector<Colour>& pixels, int side);

/// A PNG file as a URL, for a page or an SVG.
std::string data_url(std::string_view file);

}  // namespace moekit::app::lab
