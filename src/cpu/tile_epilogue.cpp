#include "cpu/tile_epilogue.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cpu/cover.hpp"
#include "cpu/scratch.hpp"
#include "cpu/tile_product.hpp"
#include "cpu/tile_reduction.hpp"

namespace gemmsmith::cpu {
namespace {

using epilogue::Instruction;

/// Long enough to hide the cost of interpreting, and short enough for a dozen registers to stay in the L1 cache.
constexpr std::int64_t strip_elements = 512;
constexpr std::int64_t tall_strip_columns = 32;
constexpr std::int64_t strips_ahead = 2;
constexpr std::int64_t register_stride = Scratch::stride_for(strip_elements);

/// A register holds a strip's rows one after another, with no gaps.
struct Strip {
  Range rows;
  Range columns;

  std::int64_t size() const { return rows.size * columns.size; }
};

class Interpreter {
 public:
  Interpreter(const problem::Product& product, const problem::Bindings& bindings, const StripProgram& strips,
              const Tile& tile, const Sums& sums, float* registers)
      : product_(product), bindings_(bindings), strips_(strips), tile_(tile), sums_(sums), registers_(registers) {
    for (const epilogue::Store& store : product.epilogue.stores) {
      if (store.port.fold != nullptr) reductions_.emplace_back(store, tile);
    }
  }

  /// A tile's rows are too short for the CPU to foresee, so each strip would wait for memory.
  void prefetch_matrices(const Strip& strip) const {
    const auto ask_for = [&](const problem::Matrix& matrix, const epilogue::Port& port) {
      if (port.fold != nullptr || port.role == epilogue::Port::Role::row_counter) return;
      if (matrix.row_stride == 0 || matrix.gathered || matrix.blocks != problem::Blocks()) return;
      const Range columns{strip.columns.first * port.lanes, strip.columns.size * port.lanes};
      prefetch(block_of(matrix, bindings_, product_.batch, tile_.batch).part(strip.rows, columns));
    };
    for (std::size_t i = 0; i < product_.inputs.size(); ++i) ask_for(product_.inputs[i], product_.epilogue.inputs[i]);
    for (std::size_t i = 0; i < product_.outputs.size(); ++i)
      ask_for(product_.outputs[i], product_.epilogue.stores[i].port);
  }

  void evaluate(const std::vector<int>& values, const Strip& strip) const {
    for (const int value : values) execute(product_.epilogue.code[value], strip, register_of(value));
  }

  void store_outputs(const Strip& strip) {
    auto reduction = reductions_.begin();
    for (std::size_t index = 0; index < product_.outputs.size(); ++index) {
      const epilogue::Port& port = product_.epilogue.stores[index].port;
      for (int lane = 0; lane < port.lanes; ++lane) {
        void* values = register_of(product_.epilogue.stores[index].values[lane]);
        if (port.fold == nullptr) {
          store(part_of(product_.outputs[index], lane, port.lanes, strip), values, strip.columns.size);
        } else {
          reduction->add(static_cast<const float*>(values), lane, strip.rows, strip.columns);
        }
      }
      if (port.fold != nullptr) ++reduction;
    }
  }

  void store_partials(const Tiling& tiling) const {
    auto reduction = reductions_.begin();
    for (std::size_t index = 0; reduction != reductions_.end(); ++index) {
      if (product_.epilogue.stores[index].port.fold == nullptr) continue;
      reduction++->write(block_of(product_.outputs[index], bindings_, product_.batch, tile_.batch), tiling);
    }
  }

 private:
  void* register_of(int value) const { return registers_ + strips_.register_of[value] * register_stride; }

  Block part_of(const problem::Matrix& matrix, int lane, int lanes, const Strip& strip) const {
    return block_of(matrix, bindings_, product_.batch, tile_.batch).lane(lane, lanes).part(strip.rows, strip.columns);
  }

  void execute(const Instruction& instruction, const Strip& strip, void* result) const {
    switch (instruction.kind) {
      case Instruction::Kind::acc: return load_sums(instruction.lane, strip, result);
      case Instruction::Kind::input: return load_input(instruction, strip, result);
      case Instruction::Kind::constant: return fill(instruction.bits, strip, result);
      case Instruction::Kind::row: return number_rows(strip, static_cast<std::int32_t*>(result));
      case Instruction::Kind::column: return number_columns(strip, static_cast<std::int32_t*>(result));
      case Instruction::Kind::width: return fill(static_cast<std::int32_t>(product_.width), strip, result);
      case Instruction::Kind::primitive: return apply(instruction, strip, result);
    }
  }

  void load_sums(int lane, const Strip& strip, void* result) const {
    const Range rows{strip.rows.first - tile_.rows.first, strip.rows.size};
    const Range columns{strip.columns.first - tile_.columns.first, strip.columns.size};
    load(lane_of_sums(product_.epilogue, tile_, sums_, lane).part(rows, columns), result, columns.size);
  }

  void load_input(const Instruction& instruction, const Strip& strip, void* result) const {
    const epilogue::Port& port = product_.epilogue.inputs[instruction.port];
    const problem::Matrix& matrix = product_.inputs[instruction.port];
    if (port.role == epilogue::Port::Role::row_counter) return count(matrix, strip, static_cast<std::int32_t*>(result));
    if (port.fold != nullptr) {
      const problem::Matrix terms = own_terms(matrix);
      return load_folded(terms, port.fold, bindings_, part_of(terms, instruction.lane, port.lanes, strip),
                         static_cast<float*>(result));
    }
    if (matrix.gathered || matrix.blocks != problem::Blocks()) {
      const Cover cover = Cover(matrix, product_, bindings_, tile_.batch)
                              .from(strip.rows.first, strip.columns.first * port.lanes + instruction.lane);
      for (std::int64_t row = 0; row < strip.rows.size; ++row) {
        cover.load_row(row, strip.columns.size, static_cast<float*>(result) + row * strip.columns.size, port.lanes);
      }
      return;
    }
    if (!port.on_host) return load(part_of(matrix, instruction.lane, port.lanes, strip), result, strip.columns.size);
    const problem::Binding& number = bindings_[matrix.slot];
    if (port.dtype == DType::float32) return fill(number.real, strip, result);
    fill(static_cast<std::int32_t>(number.integer >> 8 * matrix.offset), strip, result);
  }

  /// `matrix` with the terms that this tile folds.
  problem::Matrix own_terms(problem::Matrix matrix) const {
    if (!product_.is_ragged(problem::Groups::Axis::pieces)) return matrix;
    matrix.offset += tile_.pieces.first * matrix.row_stride * size_of(matrix.dtype);
    matrix.terms_end = tile_.pieces.size * matrix.row_stride;
    return matrix;
  }

  /// Each element of a counter is its own offset.
  void count(const problem::Matrix& counter, const Strip& strip, std::int32_t* result) const {
    const std::int64_t start = offset_of(tile_.batch, product_.batch, counter.batch_strides);
    for (std::int64_t row = strip.rows.first; row < strip.rows.end(); ++row) {
      for (std::int64_t column = strip.columns.first; column < strip.columns.end(); ++column) {
        *result++ = static_cast<std::int32_t>(start + row * counter.row_stride + column * counter.column_stride);
      }
    }
  }

  void apply(const Instruction& instruction, const Strip& strip, void* result) const {
    std::array<const void*, epilogue::max_arity> operands = {};
    for (int i = 0; i < instruction.primitive->arity(); ++i) operands[i] = register_of(instruction.operands[i]);
    instruction.primitive->cpu(result, operands.data(), static_cast<int>(round_up(strip.size(), epilogue::cpu_block)));
  }

  template <class Element>
  static void fill(Element value, const Strip& strip, void* result) {
    std::fill_n(static_cast<Element*>(result), strip.size(), value);
  }

  static void number_rows(const Strip& strip, std::int32_t* result) {
    for (std::int64_t row = strip.rows.first; row < strip.rows.end(); ++row) {
      result = std::fill_n(result, strip.columns.size, static_cast<std::int32_t>(row));
    }
  }

  static void number_columns(const Strip& strip, std::int32_t* result) {
    for (std::int64_t row = 0; row < strip.rows.size; ++row, result += strip.columns.size) {
      std::iota(result, result + strip.columns.size, static_cast<std::int32_t>(strip.columns.first));
    }
  }

  const problem::Product& product_;
  const problem::Bindings& bindings_;
  const StripProgram& strips_;
  const Tile& tile_;
  const Sums& sums_;
  float* registers_;
  std::vector<TileReduction> reductions_;
};

}  // namespace

void finish_tile(const problem::Product& product, const problem::Bindings& bindings, const StripProgram& strips,
                 const Tiling& tiling, const Tile& tile, const Sums& sums) {
  thread_local Scratch registers;
  Interpreter interpreter(product, bindings, strips, tile, sums, registers.reserve(strips.registers * register_stride));
  const std::int64_t width = std::min(tile.columns.size, strips.tall_strips ? tall_strip_columns : strip_elements);
  const std::int64_t height = strip_elements / width;
  for (std::int64_t column = tile.columns.first; column < tile.columns.end(); column += width) {
    const Range columns = tile.columns.piece(column, width);
    interpreter.evaluate(strips.hoisted, {tile.rows.piece(tile.rows.first, height), columns});
    for (std::int64_t row = tile.rows.first; row < tile.rows.end(); row += height) {
      const Strip strip{tile.rows.piece(row, height), columns};
      if (const std::int64_t later = row + strips_ahead * height; later < tile.rows.end())
        interpreter.prefetch_matrices({tile.rows.piece(later, height), columns});
      interpreter.evaluate(strips.repeated, strip);
      interpreter.store_outputs(strip);
    }
  }
  interpreter.store_partials(tiling);
}

}  // namespace gemmsmith::cpu
