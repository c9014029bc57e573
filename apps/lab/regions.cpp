#include "apps/lab/regions.hpp"

#include <algorithm>

#include "apps/lab/png.hpp"

namespace moekit::app::lab {
namespace {

// Fading to white, since a mixture of two experts' colours would look like a third's. The colour stays pale
// enough for points to stand out.
Colour shade(const Choice& first, const Choice& second) {
  return mix(kWhite, kPalette[first.expert], std::lerp(0.55F, 0.07F, second.weight / first.weight));
}

// Logits are linear in the place, so between two corners they interpolate exactly.
struct Corner {
  Point at;
  std::vector<float> logits;

  Corner towards(const Corner& other, float share) const {
    Corner between{{std::lerp(at.x, other.at.x, share), std::lerp(at.y, other.at.y, share)}, logits};
    for (size_t e = 0; e < logits.size(); ++e)
      between.logits[e] = std::lerp(logits[e], other.logits[e], share);
    return between;
  }
};

// The part of a polygon in which `expert` beats `rival`. Ties go to the lower id, as in the gate.
std::vector<Corner> clipped(const std::vector<Corner>& polygon, int expert, int rival) {
  const auto lead = [&](const Corner& corner) { return corner.logits[expert] - corner.logits[rival]; };
  const auto wins = [&](const Corner& corner) {
    return expert <= rival ? lead(corner) >= 0 : lead(corner) > 0;
  };
  std::vector<Corner> part;
  for (size_t i = 0; i < polygon.size(); ++i) {
    const Corner& from = polygon[i];
    const Corner& to = polygon[(i + 1) % polygon.size()];
    if (wins(from)) part.push_back(from);
    if (wins(from) != wins(to)) part.push_back(from.towards(to, lead(from) / (lead(from) - lead(to))));
  }
  return part;
}

std::vector<Points> cells_of(const LayerStorage& weights, Engine& engine) {
  const int experts = weights.layer().config.experts;
  const Points square = {{-1, -1}, {1, -1}, {1, 1}, {-1, 1}};
  const std::vector<float> logits = probabilities(weights, square, engine).logits;
  std::vector<Corner> plane;
  for (auto row = logits.begin(); row != logits.end(); row += experts)
    plane.push_back({square[plane.size()], {row, row + experts}});

  std::vector<Points> cells(experts);
  for (int expert = 0; expert < experts; ++expert) {
    std::vector<Corner> polygon = plane;
    for (int rival = 0; rival < experts; ++rival) polygon = clipped(polygon, expert, rival);
    for (const Corner& corner : polygon) cells[expert].push_back(corner.at);
  }
  return cells;
}

// Where a point falls among `side` by `side` pixels, whose middles are the whole numbers.
Point in_pixels(Point at, int side) { return {(1 + at.x) * side / 2 - 0.5F, (1 - at.y) * side / 2 - 0.5F}; }

Colour colour_at(const Regions& regions, Point at) {
  constexpr int kLast = Regions::kSide - 1;
  const Point pixel = in_pixels(at, Regions::kSide);
  const float x = std::clamp<float>(pixel.x, 0, kLast);
  const float y = std::clamp<float>(pixel.y, 0, kLast);
  const int left = std::min(static_cast<int>(x), kLast - 1);
  const int top = std::min(static_cast<int>(y), kLast - 1);
  const Colour* above = &regions.colours[top * Regions::kSide + left];
  const Colour* below = above + Regions::kSide;
  return mix(mix(above[0], above[1], x - left), mix(below[0], below[1], x - left), y - top);
}

float distance_to_edge(Point at, Point from, Point to) {
  const float dx = to.x - from.x;
  const float dy = to.y - from.y;
  const float along = ((at.x - from.x) * dx + (at.y - from.y) * dy) / (dx * dx + dy * dy + 1e-12F);
  const float share = std::clamp(along, 0.0F, 1.0F);
  const Point away{at.x - from.x - share * dx, at.y - from.y - share * dy};
  return std::sqrt(away.x * away.x + away.y * away.y);
}

float distance_to_border(const Regions& regions, Point at) {
  float nearest = INFINITY;
  for (const Points& cell : regions.cells) {
    for (size_t i = 0; i < cell.size(); ++i)
      nearest = std::min(nearest, distance_to_edge(at, cell[i], cell[i + 1 < cell.size() ? i + 1 : 0]));
  }
  return nearest;
}

}  // namespace

Routed probabilities(LayerStorage weights, const Points& points, Engine& engine) {
  const LayerConfig config = weights.layer().config;
  weights.set_gate({.top_k = config.experts, .temperature = config.gate.temperature, .renormalise = false});
  return engine.route(weights, points);
}

Regions regions_of(const LayerStorage& weights, Engine& engine) {
  Regions regions{{}, cells_of(weights, engine)};
  const Routed grid = probabilities(weights, grid_points(Regions::kSide), engine);
  for (const std::vector<Choice>& choices : grid.choices)
    regions.colours.push_back(shade(choices[0], choices[1]));
  return regions;
}

std::string image_url(const Regions& regions) { return data_url(png(regions.colours, Regions::kSide)); }

std::string png_with_borders(const Regions& regions) {
  constexpr int kSide = 512;
  constexpr Colour kBorder = {70, 70, 70};
  std::vector<Colour> pixels;
  for (const Point at : grid_points(kSide)) {
    const float covered = std::clamp(1.1F - distance_to_border(regions, at) * kSide / 2, 0.0F, 1.0F);
    pixels.push_back(mix(colour_at(regions, at), kBorder, covered));
  }
  return png(pixels, kSide);
}

}  // namespace moekit::app::lab
