# A library, so that the tests can reach the judge and the roofline page.
add_library(moekit_validation STATIC
  gradients.cpp tensor_set.cpp validation/export.cpp validation/judge.cpp validation/judge_gradients.cpp
  validation/near_ties.cpp validation/problem.cpp validation/stages.cpp validation/verdicts.cpp
  roofline/captions.cpp roofline/chart.cpp roofline/figures.cpp roofline/page.cpp roofline/text.cpp)
target_include_directories(moekit_validation PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moekit_validation PUBLIC moekit fmt::fmt-header-only PRIVATE moekit_warnings)

add_subdirectory(lab)

add_executable(moekit_command
  bench.cpp bench_report.cpp cost/cost.cpp cost/report.cpp main.cpp measuring.cpp options.cpp report.cpp
  roofline/command.cpp roofline/measure.cpp run.cpp validate.cpp)
set_target_properties(moekit_command PROPERTIES OUTPUT_NAME moekit)
target_compile_definitions(moekit_command PRIVATE MOEKIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(moekit_command PRIVATE
  moekit_bench moekit_lab moekit_validation moekit_warnings CLI11::CLI11 nlohmann_json::nlohmann_json)
