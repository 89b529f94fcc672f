#include "cuda/plan/common/tensors.hpp"

#include <algorithm>

#include "cuda/plan/common/operand_formats.hpp"

namespace gemmsmith::cuda {

int KernelTensors::count_ports(Access access) const {
  return static_cast<int>(std::ranges::count(inputs, access, &KernelTensor::access) +
                          std::ranges::count(outputs, access, &KernelTensor::access));
}

std::vector<KernelTensors::List> KernelTensors::lists() const {
  if (segments.empty()) return {{"Source", sources}, {"Input", inputs}, {"Output", outputs}, {"", of_folds}};
  std::vector<List> lists = {{"Activation", {&a(), 1}}, {"Weight", segments.front().b}};
  for (const Segment& later : std::span(segments).subspan(1))
    lists.insert(lists.end(), {{"", {&later.a, 1}}, {"", later.b}});
  lists.insert(lists.end(), {{"RowScale", row_scales},
                             {"ColumnScale", column_scales},
                             {"Microscale", microscales},
                             {"ZeroPoint", zero_points}});
  lists.insert(
      lists.end(),
      {{"OutputScale", output_scales}, {"Record", positions}, {"Input", inputs}, {"Output", outputs}, {"", of_folds}});
  return lists;
}

std::vector<KernelTensor> KernelTensors::all() const {
  std::vector<KernelTensor> tensors;
  for (const List& list : lists()) tensors.insert(tensors.end(), list.tensors.begin(), list.tensors.end());
  return tensors;
}

int KernelTensors::count_maps(std::optional<Box> KernelTensor::* kind) const {
  return static_cast<int>(
      std::ranges::count_if(all(), [&](const KernelTensor& each) { return (each.*kind).has_value(); }));
}

KernelTensors port_tensors(const problem::Product& product) {
  KernelTensors tensors;
  for (std::size_t i = 0; i < product.inputs.size(); ++i) {
    const epilogue::Port& port = product.epilogue.inputs[i];
    Access access = port.on_host ? Access::host_number : Access::direct;
    if (port.role == epilogue::Port::Role::row_counter) access = Access::counter;
    if (port.role == epilogue::Port::Role::last_store) access = Access::last_output;
    if (port.fold != nullptr) access = Access::folded;
    tensors.inputs.push_back({product.inputs[i], access, port.lanes});
    tensors.inputs.back().matrix.dtype = port.dtype;
  }
  for (std::size_t i = 0; i < product.outputs.size(); ++i) {
    const epilogue::Port& port = product.epilogue.stores[i].port;
    const bool reduces = port.fold != nullptr;
    tensors.outputs.push_back({product.outputs[i], reduces ? Access::reduced : Access::direct, port.lanes});
    if (reduces) tensors.outputs.back().matrix.dtype = DType::float32;
  }
  return tensors;
}

KernelTensors product_tensors(const problem::Product& product) {
  KernelTensors tensors = port_tensors(product);
  const auto add_panels = [](const std::vector<problem::Matrix>& panels, std::vector<KernelTensor>& to) {
    for (const problem::Matrix& panel : panels) to.push_back({panel.transposed()});
  };
  for (const auto& [a, b] : segments_of(product)) {
    tensors.segments.push_back({{a}});
    std::vector<problem::Matrix> panels = b;
    for (int term = 0; term < terms_of(product); ++term) {
      add_panels(panels, tensors.segments.back().b);
      for (problem::Matrix& panel : panels) panel.offset += panel.term_stride * size_of(panel.dtype);
    }
  }
  if (product.a_scales) tensors.row_scales.push_back({*product.a_scales});
  add_panels(product.b_scales, is_microscaled(product) ? tensors.microscales : tensors.column_scales);
  add_panels(product.b_zero_points, tensors.zero_points);
  for (std::size_t i = 0; i < product.outputs.size(); ++i) {
    if (product.epilogue.stores[i].quantizing) tensors.output_scales.push_back({product.output_scales[i]});
  }
  if (product.a_positions) tensors.positions.push_back({*product.a_positions});
  add_panels(product.b_positions, tensors.positions);
  return tensors;
}

void access_by_runs(KernelTensors& tensors, int run) {
  const auto widen = [&](KernelTensor& port, bool is_input) {
    const problem::Matrix& matrix = port.matrix;
    if (port.access != Access::direct || matrix.is_packed()) return;
    const bool is_constant_in_run =
        matrix.column_stride == 0 || (matrix.blocks.columns % run == 0 && matrix.blocks.first_column % run == 0);
    problem::Matrix distinct = matrix;
    if (is_input && matrix.row_stride == 0) distinct.rows = 1;
    if (is_plain(matrix) && has_aligned_rows(distinct) && matrix.dtype != DType::float8_e8m0fnu) {
      port.access = Access::vector;
    } else if (is_input && port.lanes == 1 && is_constant_in_run) {
      port.access = Access::per_run;
    } else if (is_plain(matrix) && matrix.column_stride == 1) {
      port.access = Access::adjacent;
    }
  };
  for (KernelTensor& input : tensors.inputs) widen(input, true);
  for (KernelTensor& output : tensors.outputs) widen(output, false);
}

}  // namespace gemmsmith::cuda
