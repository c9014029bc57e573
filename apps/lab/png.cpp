#include "apps/lab/png.hpp"

#include <stb_image_write.h>

#include <new>

namespace moekit::app::lab {

std::string png(const std::vector<Colour>& pixels, int side) {
  std::vector<uint8_t> bytes;
  for (const Colour& colour : pixels) {
    for (const float channel : colour) bytes.push_back(static_cast<uint8_t>(std::lround(channel)));
  }
  std::string file;
  const auto append = [](void* out, void* data, int size) {
    static_cast<std::string*>(out)->append(static_cast<const char*>(data), size);
  };
  if (stbi_write_png_to_func(append, &file, side, side, 3, bytes.data(), 0) == 0) throw std::bad_alloc();
  return file;
}

std::string data_url(std::string_view file) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string url = "data:image/png;base64,";
  for (size_t start = 0; start < file.size(); start += 3) {
    const std::string_view group = file.substr(start, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i) bits |= static_cast<uint8_t>(group[i]) << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) url += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return url;
}

}  // namespace moekit::app::lab
