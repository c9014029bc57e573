#pragma once

#include <span>
#include <string_view>

namespace moekit::app::lab {

struct PageFile {
  std::string_view name, text;
};

/// The files of apps/lab/page/, which CMake copies into the program.
std::span<const PageFile> page_files();

}  // namespace moekit::app::lab
