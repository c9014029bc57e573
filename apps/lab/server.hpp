#pragma once

#include "apps/lab/engine.hpp"

namespace moekit::app::lab {

/// Serves the page on loopback until the process ends. Port 0 takes any free one. Calls `listening` with the
/// page's address first, and throws if the port cannot be had.
void serve(int port, Engine& engine, const std::function<void(const std::string&)>& listening);

}  // namespace moekit::app::lab
