#include "cpu/adafactor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/adafactor_windows.h"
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

/// A square that underflows is lost from a sum. Up to this scale, its direction does not matter.
constexpr double kLargestSafeScale = 1e18;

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
        pieces_(std::clamp<std::int64_t>(size_ / kMinFactorPiece, 1, kMaxFactorPieces)),
        shares_(job.walks ? std::min(pieces_, 2 * std::int64_t{threads_}) : pieces_) {}

  void run(plan::FactorPass pass) const {
    using enum plan::FactorPass;
    if (pass == sum && size_ > 0) sum_lines();
    if (pass == blend || pass == scale) scale_lines(pass == blend);
    if (pass == measure) measure_all();
    if (pass == move && size_ > 0) move_all();
  }

 private:
  static std::byte* bytes(T* numbers) { return reinterpret_cast<std::byte*>(numbers); }
  static T* numbers(std::byte* bytes) { return reinterpret_cast<T*>(bytes); }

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
    const std::int64_t pieces = std::min(shares_, count);
    for_each_piece(pieces, [&](std::int64_t piece) {
      visit(count * piece / pieces, count * (piece + 1) / pieces);
    });
  }

  /// The first element of a piece of the slab.
  std::int64_t start_of(std::int64_t piece, std::int64_t pieces) const {
    if (piece == pieces) return tensor_.end();
    return std::max(tensor_.begin(), (tensor_.begin() + size_ / pieces * piece) & -kTile);
  }

  /// Calls visit(run, offset from `values`) for each row's share of `count` elements, with `at` on
  /// it.
  template <class Visit>
  void for_each_run(const std::byte* values, std::int64_t count, Cursor& at, Visit visit) const {
    const std::int64_t width = format::kSizes[job_.formats[kGrad]].main;
    for (std::int64_t offset = 0; offset < count;) {
      const std::int64_t length = std::min(count - offset, tensor_.columns - at.column);
      visit(GradientRun{values + offset * width, length, tensor_.grad_factor}, offset);
      at.advance(tensor_, length);
      offset += length;
    }
  }

  /// Calls visit(run, cursor) for the runs of [begin, end). They are the same in any layout.
  template <class Visit>
  void read_runs(std::int64_t begin, std::int64_t end, Visit visit) const {
    GradientWindow grad(job_.array(kGrad), end);
    read_runs(grad, begin, end, visit);
  }

  template <class Visit>
  void read_runs(GradientWindow& grad, std::int64_t begin, std::int64_t end, Visit visit) const {
    Cursor at = Cursor::at(tensor_, begin);
    const std::int64_t columns = tensor_.columns;
    const std::int64_t span = columns < kSpan ? kSpan / columns * columns : kSpan;
    for (; begin < end; begin += span) {
      const std::int64_t count = std::min(span, end - begin);
      for_each_run(grad.open(begin, begin + count), count, at,
                   [&](const GradientRun& run, std::int64_t) { visit(run, at); });
    }
  }

  /// What the squares of a row of the only matrix are multiplied by, once its sum is complete.
  T weight_of_row(std::int64_t row, const rule::Blend<double>& blend) const {
    return 1 / tensor_.blended<T>(blend, 0, tensor_.place_of_row(0, row));
  }

  /// `last` is the row's last run.
  void add_weighted_row(const GradientRun& last, std::int64_t row, T weight, T* sums) const {
    const std::int64_t columns = tensor_.columns;
    if (last.count == columns) return on_runs_.add_weighted(last, weight, bytes(sums));
    read_runs(row * columns, (row + 1) * columns, [&](const GradientRun& run, const Cursor& at) {
      on_runs_.add_weighted(run, weight, bytes(sums + at.column));
    });
  }

  void sum_bands(std::int64_t from, std::int64_t to, const rule::Blend<double>& blend) const {
    const std::int64_t bands = tensor_.bands, columns = tensor_.columns;
    const auto start_of_band = [&](std::int64_t band) {
      const std::int64_t row = band / bands * tensor_.rows + tensor_.band_start(band % bands);
      return tensor_.begin() + row * columns;
    };
    T* const plain = numbers(tensor_.band_sums);
    T* const weighted = numbers(tensor_.weighted_sums);
    std::fill(plain + from * columns, plain + to * columns, T{0});
    if (weighted) std::fill(weighted + from * columns, weighted + to * columns, T{0});
    // Matrices of one band are walked together, as they may be far smaller than a span.
    const std::int64_t together = bands == 1 ? to - from : 1;
    GradientWindow grad(job_.array(kGrad), start_of_band(to));
    for (std::int64_t band = from; band < to; band += together) {
      const std::int64_t within = band % bands;
      const std::int64_t end = start_of_band(band + together);
      std::int64_t position = start_of_band(band), measured = position;
      double of_weight = 0;
      read_runs(grad, position, end, [&](const GradientRun& run, const Cursor& at) {
        T* const own = plain + (at.matrix * bands + within) * columns + at.column;
        double& sum = tensor_.sums[tensor_.place_of_row(at.matrix, at.row)];
        sum = (at.column == 0 ? 0 : sum) + on_runs_.add_squares(run, bytes(own));
        if (!weighted) return;
        const bool adds_row = at.column + run.count == columns && sum != 0;
        const T weight = adds_row ? weight_of_row(at.row, blend) : 0;
        // The weight is read in step with the gradient, to keep memory busy during the arithmetic.
        position += run.count;
        const std::int64_t stop = position == end ? end : position & -kTile;
        if (stop > measured) of_weight += measure_weight(std::exchange(measured, stop), stop);
        if (adds_row) add_weighted_row(run, at.row, weight, weighted + band * columns);
      });
      if (weighted) tensor_.totals[plan::kFirstBandTotal + band] = of_weight;
    }
  }

  void sum_lines() const {
    const std::int64_t bands = tensor_.bands, columns = tensor_.columns;
    const auto blend = tensor_.formula.blend<double>(tensor_.step());
    share_out(tensor_.matrices * bands,
              [&](std::int64_t from, std::int64_t to) { sum_bands(from, to, blend); });
    for (std::int64_t matrix = 0; matrix < tensor_.matrices; ++matrix) {
      double* const sums = tensor_.sums + tensor_.place_of_column(matrix, 0);
      const T* own = numbers(tensor_.band_sums) + matrix * bands * columns;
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
        // Rows and columns have a loop each, which the compiler can then vectorize.
        const auto for_each_line = [&](auto visit) {
          std::int64_t line = 0;
          for (; line < tensor.whole_rows; ++line) visit(line);
          for (line = tensor.whole_rows; line < tensor.lines(); ++line) visit(line);
        };
        if (blends) {
          for_each_line(
              [&](std::int64_t line) { tensor.template blend_line<T>(blend, matrix, line); });
        }
        double sum = 0;
        for (std::int64_t row = 0; row < tensor.whole_rows; ++row) {
          sum += tensor.template moment<T>(matrix, row);
        }
        const double mean = sum / static_cast<double>(tensor.whole_rows);
        for_each_line(
            [&](std::int64_t line) { tensor.template scale_line<T>(matrix, line, mean); });
        if (tensor.weighted_sums)
          tensor.totals[plan::kRootOfMean] = tensor.formula.row_scale(1, mean);
      }
    };
    if (tensor_.matrices == 1) return work(0, 1);
    share_out(tensor_.matrices, work);
  }

  /// An element's squared direction is its square over its row's moment, times a factor for its
  /// column. So the weighted sums give the total, unless the bound on the scale applies somewhere.
  bool weighted_sums_suffice() const {
    struct Largest {
      T of_all = 0, with_gradient = 0;
    };
    const auto largest_of = [&](std::int64_t first, std::int64_t count) {
      Largest largest;
      for (std::int64_t line = first; line < first + count; ++line) {
        const T scale = numbers(tensor_.scales)[line];
        if (!(scale <= largest.of_all)) largest.of_all = scale >= 0 ? scale : INFINITY;
        if (tensor_.sums[line] != 0 && scale > largest.with_gradient) largest.with_gradient = scale;
      }
      return largest;
    };
    const Largest row = largest_of(tensor_.place_of_row(0, 0), tensor_.rows);
    const Largest column = largest_of(tensor_.place_of_column(0, 0), tensor_.columns);
    return row.with_gradient * column.with_gradient <= largest_scale_ &&
           std::min<double>(largest_scale_, row.of_all * column.of_all) <= kLargestSafeScale &&
           tensor_.totals[plan::kRootOfMean] * column.with_gradient <= kLargestSafeScale;
  }

  double add_up_weighted_sums() const {
    const RunScales scales{tensor_.totals[plan::kRootOfMean], scales_at({}).of_columns,
                           kLargestSafeScale};
    double total = 0;
    for (std::int64_t band = 0; band < tensor_.bands; ++band) {
      T* const sums = numbers(tensor_.weighted_sums) + band * tensor_.columns;
      total += on_runs_.add_up_scaled({bytes(sums), tensor_.columns, 1}, scales);
    }
    return total;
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

  /// Also takes the gradient into the moment.
  double measure_vector(std::int64_t begin, std::int64_t end) const {
    const auto blend = tensor_.formula.blend<double>(tensor_.step());
    GradientWindow grad(job_.array(kGrad), end);
    Window moment(job_.array(kFirstMoment));
    T room[kTile];
    double sum = 0;
    for_each_tile(begin, end, job_.size, [&](const Tile& tile) {  // Each starts a block.
      const GradientRun run{grad.open(tile.begin, tile.end), tile.end - tile.begin,
                            tensor_.grad_factor};
      std::byte* const moments = moment.open(tile).main;
      on_runs_.blend(run, blend, moments);
      sum += on_runs_.measure(run, scales_of(moments, run, room));
      moment.close(tile);
    });
    return sum;
  }

  double measure_matrices(std::int64_t begin, std::int64_t end) const {
    double sum = 0;
    read_runs(begin, end, [&](const GradientRun& run, const Cursor& at) {
      sum += on_runs_.measure(run, scales_at(at));
    });
    return sum;
  }

  double measure_weight(std::int64_t begin, std::int64_t end) const {
    if (!tensor_.formula.scales_rate) return 0;
    Window weight(job_.array(kWeight));
    double sum = 0;
    for_each_tile(begin, end, job_.size, [&](const Tile& tile) {
      sum += loops_.sum_squares[job_.formats[kWeight]](weight.open(tile), tile.count, 1);
    });
    return sum;
  }

  void measure_all() const {
    std::array<double, 2> sums[kMaxFactorPieces], total{};
    const bool is_weighted = size_ > 0 && tensor_.weighted_sums;
    std::int64_t pieces = size_ > 0 ? pieces_ : 0;
    for (std::int64_t band = 0; is_weighted && band < tensor_.bands; ++band) {
      total[1] += tensor_.totals[plan::kFirstBandTotal + band];
    }
    if (is_weighted && weighted_sums_suffice()) {
      total[0] = add_up_weighted_sums();
      pieces = 0;
    }
    for_each_piece(pieces, [&](std::int64_t piece) {
      const std::int64_t begin = start_of(piece, pieces), end = start_of(piece + 1, pieces);
      sums[piece] = {tensor_.is_matrix ? measure_matrices(begin, end) : measure_vector(begin, end),
                     is_weighted ? 0 : measure_weight(begin, end)};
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
    GradientWindow grad(job_.array(kGrad), end);
    Window padded_grad(job_.array(kGrad)), weight(job_.array(kWeight));
    Window moment(job_.array(kFirstMoment));
    Window momentum(job_.array(last)), average(job_.average_array());
    alignas(64) T room[kTile] = {};
    std::uint32_t terms = 0;
    Cursor at = Cursor::at(tensor_, begin);
    const bool rows_are_blocks = tensor_.is_matrix && tensor_.columns % kBlock == 0;
    const auto move_tile = [&](const Tile& tile) {
      const Stream weights = weight.open(tile);
      std::byte* const momenta = has_momentum ? momentum.open(tile).main : nullptr;
      std::uint32_t own_terms = 0;
      const auto move_blocks = [&](const GradientRun& run, std::int64_t offset, RunScales scales) {
        own_terms +=
            own_loops_.move[format]({run,
                                     job_.formats[kGrad],
                                     scales,
                                     advance(weights, format, offset),
                                     momenta ? momenta + offset * std::int64_t{sizeof(T)} : nullptr,
                                     &scalars,
                                     {key, tile.first + offset}});
      };
      const bool is_whole = tile.end - tile.begin == tile.count;
      const GradientRun all{
          is_whole ? grad.open(tile.begin, tile.end) : padded_grad.open(tile).main, tile.count,
          tensor_.grad_factor};
      if (!tensor_.is_matrix) {
        move_blocks(all, 0, scales_of(moment.open(tile).main, all, room));
      } else if (rows_are_blocks) {
        for_each_run(all.values, all.count, at, [&](const GradientRun& run, std::int64_t offset) {
          move_blocks(run, offset, scales_at(at));
        });
      } else {
        T* const first = room + (tile.begin - tile.first);
        for_each_run(all.values, tile.end - tile.begin, at,
                     [&](const GradientRun& run, std::int64_t offset) {
                       on_runs_.products(scales_at(at), run.count, bytes(first + offset));
                     });
        move_blocks(all, 0, {1, bytes(room), largest_scale_});
      }
      if (has_momentum) momentum.close(tile);
      if (job_.average) {
        loops_.average[format](weights, tile.count, average.open(tile), 1 - tensor_.ema_decay);
        average.close(tile);
      }
      if (tensor_.checksum && !is_whole) {  // Without the padding.
        own_terms = loops_.checksum(weights, tile.begin - tile.first, tile.end - tile.first);
      }
      terms += own_terms;
      weight.close(tile);
    };
    for_each_tile(begin, end, job_.size, move_tile, rows_are_blocks && !job_.walks ? kSpan : kTile);
    return terms;
  }

  void move_all() const {
    const rule::Move<double> scalars = tensor_.move<double>();
    const std::uint32_t key =
        format::draw_key(tensor_.seed, tensor_.id, static_cast<std::uint64_t>(tensor_.step()));
    std::uint32_t terms[kMaxFactorPieces];
    for_each_piece(shares_, [&](std::int64_t piece) {
      terms[piece] = move(start_of(piece, shares_), start_of(piece + 1, shares_), scalars, key);
    });
    if (!tensor_.checksum) return;
    auto sum = static_cast<std::uint32_t>(base::read_as<std::uint64_t>(tensor_.checksum));
    for (std::int64_t piece = 0; piece < shares_; ++piece) sum += terms[piece];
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
  /// The pieces of a pass whose result does not depend on them. Strided copies want long ones.
  std::int64_t shares_;
  double largest_scale_ = tensor_.formula.largest_scale<T>();
};

}  // namespace

void run_pass(plan::FactorPass pass, const plan::Job& job, const plan::Factoring& tensor,
              int threads) {
  if (tensor.is_float64) return FactorPasses<double>(job, tensor, threads).run(pass);
  FactorPasses<float>(job, tensor, threads).run(pass);
}

}  // namespace stepwell::cpu
