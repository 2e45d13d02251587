#include "cpu/adafactor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/array.h"
#include "cpu/isa.h"
#include "cpu/stretches.h"
#include "cpu/threads.h"
#include "formats/random.h"

namespace stepwell::cpu {
namespace {

using plan::Cursor;

/// A pass is cut into up to this many pieces for the threads, each with sums of its own.
constexpr std::int64_t kMaxFactorPieces = 128;
constexpr std::int64_t kMinFactorPiece = 1 << 14;

/// An operand, a tile at a time. It skips the Stage where it can, as these passes do so little
/// with each tile that opening it would show.
class Window {
 public:
  explicit Window(const Array& array)
      : array_(array),
        is_flat_(!array.walks || (array.walks->main.empty() && array.walks->extra.empty())) {}

  /// As whole blocks, from `tile.first` on.
  Stream open(const Tile& tile) {
    return in_place(tile) ? advance(array_.stream, array_.format, tile.first)
                          : stage_.open(array_, tile);
  }

  void close(const Tile& tile) {
    if (!in_place(tile)) stage_.close(array_, tile);
  }

 private:
  bool in_place(const Tile& tile) const { return is_flat_ && tile.end - tile.begin == tile.count; }

  Array array_;
  bool is_flat_;
  Stage stage_;
};

/// T is the type of the weight's arithmetic.
template <class T>
class FactorPasses {
 public:
  FactorPasses(const plan::Job& job, const plan::Factoring& tensor, int threads)
      : job_(job),
        tensor_(tensor),
        loops_(kernels()),
        own_loops_(adafactor_kernels()),
        on_runs_(own_loops_.gradient[job.formats[kGrad]]),
        size_(tensor.end() - tensor.begin()),
        threads_(threads_for(size_, threads)),
        pieces_(std::clamp<std::int64_t>(size_ / kMinFactorPiece, 1, kMaxFactorPieces)) {}

  void run(plan::FactorPass pass) const {
    using enum plan::FactorPass;
    if (pass == sum && size_ > 0) sum_lines();
    if (pass == blend || pass == scale) scale_lines(pass == blend);
    if (pass == measure) measure_all();
    if (pass == move && size_ > 0) move_all();
  }

 private:
  static std::byte* bytes(T* numbers) { return reinterpret_cast<std::byte*>(numbers); }

  /// A thread gets the same part of the tensor in each pass, and so finds it in its own cache.
  /// Taking it from another core's can be slower than from memory.
  template <class Task>
  void for_each_piece(std::int64_t pieces, Task task) const {
    parallel_in_stretches(threads_, static_cast<std::size_t>(pieces),
                          [&](std::size_t piece) { task(static_cast<std::int64_t>(piece)); });
  }

  /// Calls visit(from, to) for each piece's share of `count` things.
  template <class Visit>
  void share_out(std::int64_t count, Visit visit) const {
    const std::int64_t pieces = std::min(pieces_, count);
    for_each_piece(pieces, [&](std::int64_t piece) {
      visit(count * piece / pieces, count * (piece + 1) / pieces);
    });
  }

  /// The first element of a piece of the slab.
  std::int64_t start_of(std::int64_t piece) const {
    if (piece == pieces_) return tensor_.end();
    return std::max(tensor_.begin(), (tensor_.begin() + size_ / pieces_ * piece) & -kTile);
  }

  /// Calls visit(run, offset within the tile) for each row's share of a tile, with `at` on it.
  template <class Visit>
  void for_each_run(const std::byte* values, const Tile& tile, Cursor& at, Visit visit) const {
    const std::int64_t width = format::kSizes[job_.formats[kGrad]].main;
    for (std::int64_t element = tile.begin; element < tile.end;) {
      const std::int64_t count = std::min(tile.end - element, tensor_.columns - at.column);
      const std::int64_t offset = element - tile.first;
      visit(GradientRun{values + offset * width, count, tensor_.grad_factor}, offset);
      at.advance(tensor_, count);
      element += count;
    }
  }

  void sum_lines() const {
    const std::int64_t bands = tensor_.bands, columns = tensor_.columns;
    T* const band_sums = reinterpret_cast<T*>(tensor_.band_sums);
    share_out(tensor_.matrices * bands, [&](std::int64_t from, std::int64_t to) {
      Window grad(job_.array(kGrad));
      std::fill(band_sums + from * columns, band_sums + to * columns, T{0});
      const auto row_of = [&](std::int64_t band) {
        return band / bands * tensor_.rows + tensor_.band_start(band % bands);
      };
      // Matrices of one band are walked together, as they may be far smaller than a tile.
      const std::int64_t together = bands == 1 ? to - from : 1;
      for (std::int64_t band = from; band < to; band += together) {
        const std::int64_t begin = tensor_.begin() + row_of(band) * columns;
        const std::int64_t end = tensor_.begin() + row_of(band + together) * columns;
        const std::int64_t within = band % bands;
        Cursor at = Cursor::at(tensor_, begin);
        for_each_tile(begin, end, job_.size, [&](const Tile& tile) {
          for_each_run(grad.open(tile).main, tile, at, [&](const GradientRun& run, std::int64_t) {
            T* const own = band_sums + (at.matrix * bands + within) * columns + at.column;
            double& sum = tensor_.sums[tensor_.place_of_row(at.matrix, at.row)];
            sum = (at.column == 0 ? 0 : sum) + on_runs_.add_squares(run, bytes(own));
          });
        });
      }
    });
    for (std::int64_t matrix = 0; matrix < tensor_.matrices; ++matrix) {
      double* const sums = tensor_.sums + tensor_.place_of_column(matrix, 0);
      const T* own = band_sums + matrix * bands * columns;
      for (std::int64_t column = 0; column < columns; ++column) sums[column] = own[column];
      for (std::int64_t band = 1; band < bands; ++band) {
        own += columns;
        for (std::int64_t column = 0; column < columns; ++column) sums[column] += own[column];
      }
    }
  }

  void scale_lines(bool blends) const {
    const auto blend = tensor_.formula.blend<double>(tensor_.step());
    const auto work = [blends, blend, tensor = tensor_](std::int64_t from, std::int64_t to) {
      for (std::int64_t matrix = from; matrix < to; ++matrix) {
        for (std::int64_t line = 0; blends && line < tensor.lines(); ++line) {
          tensor.template blend_line<T>(blend, matrix, line);
        }
        double sum = 0;
        for (std::int64_t row = 0; row < tensor.whole_rows; ++row) {
          sum += tensor.template moment<T>(matrix, row);
        }
        const double mean = sum / static_cast<double>(tensor.whole_rows);
        for (std::int64_t line = 0; line < tensor.lines(); ++line) {
          tensor.template scale_line<T>(matrix, line, mean);
        }
      }
    };
    if (tensor_.matrices == 1) return work(0, 1);
    share_out(tensor_.matrices, work);
  }

  RunScales scales_at(const Cursor& at) const {
    T* const scales = reinterpret_cast<T*>(tensor_.scales);
    return {scales[tensor_.place_of_row(at.matrix, at.row)],
            bytes(scales + tensor_.place_of_column(at.matrix, at.column)), largest_scale_};
  }

  /// For a run of a vector. `room` gets its scales.
  RunScales scales_of(const std::byte* moments, const GradientRun& run, T* room) const {
    on_runs_.scales(moments, run.count, bytes(room));
    return {1, bytes(room), largest_scale_};
  }

  /// Returns the sums of the squared direction and of the squared weight.
  std::array<double, 2> measure(std::int64_t begin, std::int64_t end,
                                const rule::Blend<double>& blend) const {
    Window grad(job_.array(kGrad)), weight(job_.array(kWeight)), moment(job_.array(kFirstMoment));
    std::array<double, 2> sums{};
    T room[kTile];
    Cursor at = Cursor::at(tensor_, begin);
    for_each_tile(begin, end, job_.size, [&](const Tile& tile) {
      for_each_run(
          grad.open(tile).main, tile, at, [&](const GradientRun& run, std::int64_t offset) {
            if (tensor_.is_matrix) {
              sums[0] += on_runs_.measure(run, scales_at(at));
              return;
            }
            std::byte* const moments = moment.open(tile).main + offset * std::int64_t{sizeof(T)};
            on_runs_.blend(run, blend, moments);
            sums[0] += on_runs_.measure(run, scales_of(moments, run, room));
            moment.close(tile);
          });
      if (!tensor_.formula.scales_rate) return;
      sums[1] += loops_.sum_squares[job_.formats[kWeight]](weight.open(tile), tile.count, 1);
    });
    return sums;
  }

  void measure_all() const {
    const auto blend = tensor_.formula.blend<double>(tensor_.step());
    std::array<double, 2> sums[kMaxFactorPieces], total{};
    const std::int64_t pieces = size_ > 0 ? pieces_ : 0;
    for_each_piece(pieces, [&](std::int64_t piece) {
      sums[piece] = measure(start_of(piece), start_of(piece + 1), blend);
    });
    for (std::int64_t piece = 0; piece < pieces; ++piece) {
      total = {total[0] + sums[piece][0], total[1] + sums[piece][1]};
    }
    tensor_.add_to_totals(total[0], total[1]);
  }

  /// Returns the sum of the checksum's terms.
  std::uint32_t move(std::int64_t begin, std::int64_t end, const rule::Move<double>& scalars,
                     std::uint32_t key) const {
    const std::size_t last = job_.operands - 1u;
    const bool has_momentum = last == kFirstMoment + (tensor_.is_matrix ? 2u : 1u);
    const format::Id format = job_.formats[kWeight];
    Window grad(job_.array(kGrad)), weight(job_.array(kWeight)), moment(job_.array(kFirstMoment));
    Window momentum(job_.array(last)), average(job_.average_array());
    alignas(64) T room[kTile] = {};
    std::uint32_t terms = 0;
    Cursor at = Cursor::at(tensor_, begin);
    for_each_tile(begin, end, job_.size, [&](const Tile& tile) {
      const Stream weights = weight.open(tile);
      std::byte* const momenta = has_momentum ? momentum.open(tile).main : nullptr;
      const auto move_blocks = [&](const GradientRun& run, std::int64_t offset, RunScales scales) {
        own_loops_.move[format]({run,
                                 job_.formats[kGrad],
                                 scales,
                                 advance(weights, format, offset),
                                 momenta ? momenta + offset * std::int64_t{sizeof(T)} : nullptr,
                                 &scalars,
                                 {key, tile.first + offset}});
      };
      const GradientRun all{grad.open(tile).main, tile.count, tensor_.grad_factor};
      if (!tensor_.is_matrix) {
        move_blocks(all, 0, scales_of(moment.open(tile).main, all, room));
      } else if (tensor_.columns % kBlock == 0) {
        for_each_run(all.values, tile, at, [&](const GradientRun& run, std::int64_t offset) {
          move_blocks(run, offset, scales_at(at));
        });
      } else {
        for_each_run(all.values, tile, at, [&](const GradientRun& run, std::int64_t offset) {
          on_runs_.products(scales_at(at), run.count, bytes(room + offset));
        });
        move_blocks(all, 0, {1, bytes(room), largest_scale_});
      }
      if (has_momentum) momentum.close(tile);
      if (job_.average) {
        loops_.average[format](weights, tile.count, average.open(tile), 1 - tensor_.ema_decay);
        average.close(tile);
      }
      if (tensor_.checksum) {
        terms += loops_.checksum(weights, tile.begin - tile.first, tile.end - tile.first);
      }
      weight.close(tile);
    });
    return terms;
  }

  void move_all() const {
    const rule::Move<double> scalars = tensor_.move<double>();
    const std::uint32_t key =
        format::draw_key(tensor_.seed, tensor_.id, static_cast<std::uint64_t>(tensor_.step()));
    std::uint32_t terms[kMaxFactorPieces];
    for_each_piece(pieces_, [&](std::int64_t piece) {
      terms[piece] = move(start_of(piece), start_of(piece + 1), scalars, key);
    });
    if (!tensor_.checksum) return;
    auto sum = static_cast<std::uint32_t>(base::read_as<std::uint64_t>(tensor_.checksum));
    for (std::int64_t piece = 0; piece < pieces_; ++piece) sum += terms[piece];
    base::write_as(tensor_.checksum, format::Split::kChecksumMark + sum);
  }

  const plan::Job& job_;
  const plan::Factoring& tensor_;
  const Kernels& loops_;
  const AdafactorKernels& own_loops_;
  const AdafactorKernels::ForGradient& on_runs_;
  std::int64_t size_;  // Of the slab.
  int threads_;
  std::int64_t pieces_;
  double largest_scale_ = tensor_.formula.largest_scale<T>();
};

}  // namespace

void run_pass(plan::FactorPass pass, const plan::Job& job, const plan::Factoring& tensor,
              int threads) {
  if (tensor.is_float64) return FactorPasses<double>(job, tensor, threads).run(pass);
  FactorPasses<float>(job, tensor, threads).run(pass);
}

}  // namespace stepwell::cpu
