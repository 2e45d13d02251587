// The kernels of cuda/adafactor.h. T is the type of the weight's arithmetic.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/pack.h"
#include "plan/factoring.h"

namespace stepwell::cuda {

inline constexpr int kFactorPack = 8;

/// One tensor, as these kernels see it.
struct FactorWork {
  plan::Factoring tensor;
  std::int64_t size;
  Side grad, weight, moment, momentum, average;  // The last three may have no memory.
  int row_adders = 1, line_adders = 1;           // Adjacent threads that share a row, or a matrix.
  std::int64_t line_pieces = 1;                  // Blocks that share a matrix's lines.
  std::int64_t pack_blocks = 0;                  // The blocks of the kernels that work on packs.
  double* block_sums = nullptr;                  // Scratch memory, with two for each of those.

  /// Gives each thread enough work to pay for finding its tensor and for adding up its sums.
  void share_out() {
    constexpr std::int64_t kEach = 8, kMaxPieces = 64, kMaxPackBlocks = 4096;
    const auto adders_for = [](std::int64_t terms) {
      return static_cast<int>(std::bit_floor(
          static_cast<unsigned>(std::clamp<std::int64_t>(terms / kEach, 1, kThreads))));
    };
    row_adders = adders_for(tensor.columns / kFactorPack);
    line_adders = adders_for(tensor.lines());
    line_pieces = std::clamp<std::int64_t>(tensor.lines() / (kEach * kThreads), 1, kMaxPieces);
    const std::int64_t packs = is_empty() ? 0 : end_pack() - first_pack();
    pack_blocks = std::min(blocks_for((packs + kEach - 1) / kEach), kMaxPackBlocks);
  }

  bool is_empty() const { return tensor.end() == tensor.begin(); }

  /// Of a kernel with this many threads for each matrix. A vector has none.
  std::int64_t blocks_by_matrix(std::int64_t threads) const {
    return tensor.is_matrix ? blocks_for(tensor.matrices * threads) : 0;
  }

  /// The same for a kernel that adds up the gradient, of which this process may hold nothing.
  std::int64_t blocks_to_sum(std::int64_t threads) const {
    return is_empty() ? 0 : blocks_by_matrix(threads);
  }

  STEPWELL_INLINE std::int64_t first_pack() const { return tensor.begin() / kFactorPack; }
  STEPWELL_INLINE std::int64_t end_pack() const {
    return (tensor.end() + kFactorPack - 1) / kFactorPack;
  }

  /// Calls visit(place) for the packs of the elements [begin, end): for one in each `among`,
  /// starting with number `own`.
  template <class Visit>
  STEPWELL_INLINE void for_each_pack(std::int64_t begin, std::int64_t end, std::int64_t own,
                                     std::int64_t among, Visit visit) const {
    const std::int64_t held = size;
    STEPWELL_KEEP_LOOP
    for (std::int64_t at = (begin / kFactorPack + own) * kFactorPack; at < end;
         at += among * kFactorPack) {
      visit(Place::within<kFactorPack>(at, begin, end, held));
    }
  }

  template <class Visit>
  STEPWELL_INLINE void for_each_pack(std::int64_t own, Visit visit) const {
    for_each_pack(tensor.begin(), tensor.end(), own, pack_blocks * kThreads, visit);
  }
};

struct FactorSums {
  double of[2][kThreads];

  /// Adds up the sums of each `adders` threads, into those of the first.
  template <class Block>
  STEPWELL_INLINE void add_up(Block& block, int adders) {
    for (int half = adders / 2; half > 0; half /= 2) {
      block.threads([&](int thread) {
        if (thread % adders >= half) return;
        of[0][thread] += of[0][thread + half];
        of[1][thread] += of[1][thread + half];
      });
    }
  }

  STEPWELL_INLINE void set(int thread, double first, double second = 0) {
    of[0][thread] = first;
    of[1][thread] = second;
  }
};

/// Reads and writes the operands of a FactorWork.
template <class T>
struct FactorOperands {
  static constexpr bool kWide = sizeof(T) == 8;
  using Values = T[kFactorPack];
  using Plain = Choice<false, format::Exact<T>>;
  using Grads = std::conditional_t<
      kWide, Plain,
      Choice<true, format::F32, format::Nearest<format::Bf16>, format::Nearest<format::Fp16>>>;
  using Weights = std::conditional_t<
      kWide, Plain,
      Choice<true, format::F32, format::Split, format::Tracked<format::Fp16>,
             format::Stochastic<format::Bf16>, format::Stochastic<format::Fp16>>>;

  const Launch& launch;
  const FactorWork& work;
  std::int64_t block;  // Among those of this tensor.

  /// A thread's number among those of this tensor.
  STEPWELL_INLINE std::int64_t index(int thread) const { return block * kThreads + thread; }

  STEPWELL_INLINE Array array(const Side& side) const {
    return {side.stream, side.format, Path::of(launch, side.main), Path::of(launch, side.extra)};
  }

  /// Only starts the loads. Elements outside the place are zero.
  template <class Formats>
  STEPWELL_INLINE auto fetch(const Side& side, const Place& place) const {
    Pack<Formats, T, kFactorPack> pack;
    pack.fetch(array(side), place);
    return pack;
  }

  template <class Formats>
  STEPWELL_INLINE void read(const Side& side, const Place& place, Values& values) const {
    fetch<Formats>(side, place).decode(side.format, values);
  }

  STEPWELL_INLINE void read_gradient(const Place& place, Values& values) const {
    read<Grads>(work.grad, place, values);
    STEPWELL_UNROLL
    for (T& g : values) g *= static_cast<T>(work.tensor.grad_factor);
  }

  STEPWELL_INLINE static T sum_of_squares(const Values& values) {
    T sum = 0;
    STEPWELL_UNROLL
    for (const T x : values) sum += x * x;
    return sum;
  }

  template <class Formats>
  STEPWELL_INLINE std::uint32_t write(const Side& side, const Place& place, const Values& values,
                                      std::uint32_t key = 0) const {
    return Pack<Formats, T, kFactorPack>::store(array(side), values, key, place, kWeight, 0);
  }

  /// The sum of `count` squared gradients of the slab, from `first` on and `stride` apart.
  STEPWELL_INLINE T sum_of_squares(std::int64_t first, std::int64_t count,
                                   std::int64_t stride) const {
    const Path path = Path::of(launch, work.grad.main);
    const auto factor = static_cast<T>(work.tensor.grad_factor);
    T sum = 0;
    Grads::dispatch(work.grad.format, [&]<class F>() {
      const auto* const stored = in_global_memory<typename F::Stored>(work.grad.stream.main);
      using Bits = decltype(lane::to_bits(T{}));
      const auto add = [&](Bits bits) {
        const T g = F::decode(bits, bits) * factor;
        sum += g * g;
      };
      constexpr int kInFlight = 16;
      first += work.tensor.begin();
      STEPWELL_KEEP_LOOP
      for (; path.contiguous() && count >= kInFlight; count -= kInFlight) {
        Bits loaded[kInFlight];
        STEPWELL_UNROLL
        for (Bits& bits : loaded) bits = stored[std::exchange(first, first + stride)];
        STEPWELL_UNROLL
        for (const Bits bits : loaded) add(bits);
      }
      STEPWELL_KEEP_LOOP
      for (; count > 0; --count, first += stride) add(stored[path.offset_of(first)]);
    });
    return sum;
  }

  /// With a `blend`, a vector's moment first takes in the gradient.
  STEPWELL_INLINE void directions(const Place& place, const rule::Blend<T>* blend,
                                  Values& result) const {
    const plan::Factoring& tensor = work.tensor;
    const T largest = tensor.formula.largest_scale<T>();
    Values scales = {};
    read_gradient(place, result);
    if (tensor.is_matrix) {
      const T* const lines = reinterpret_cast<const T*>(tensor.scales);
      auto at = plan::Cursor::at(tensor, place.first + place.begin);
      if (place.begin == 0 && at.column + kFactorPack <= tensor.columns) {  // It is in one row.
        const T of_row = lines[tensor.place_of_row(at.matrix, at.row)];
        const T* const of_columns = lines + tensor.place_of_column(at.matrix, at.column);
        STEPWELL_UNROLL
        for (int i = 0; i < kFactorPack; ++i) scales[i] = of_row * of_columns[i];
      } else {
        STEPWELL_UNROLL
        for (int i = 0; i < kFactorPack; ++i) {
          if (!place.has(i)) continue;
          scales[i] = lines[tensor.place_of_row(at.matrix, at.row)] *
                      lines[tensor.place_of_column(at.matrix, at.column)];
          at.advance(tensor, 1);
        }
      }
    } else {
      read<Plain>(work.moment, place, scales);
      if (blend) {
        STEPWELL_UNROLL
        for (int i = 0; i < kFactorPack; ++i) {
          scales[i] = lane::flush_subnormal((*blend)(scales[i], result[i] * result[i]));
        }
        write<Plain>(work.moment, place, scales);
      }
      STEPWELL_UNROLL
      for (T& scale : scales) scale = rule::Adafactor::column_scale(scale);
    }
    STEPWELL_UNROLL
    for (int i = 0; i < kFactorPack; ++i) {
      result[i] = place.has(i) ? rule::direction(result[i], scales[i], largest) : 0;
    }
  }
};

/// Makes a kernel of one of the structs below. The launch's entries give each tensor's first block,
/// and its FactorWork in the place of a job.
template <class Part>
struct Factored {
  using Shared = FactorSums;

  static std::int64_t blocks(const FactorWork& work) { return Part::blocks(work); }

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared& shared, Block& block) {
    const Entry* entry = launch.address(launch.entries.first);
    entry += partition_point(launch.entries.count - 1, [&](std::int64_t i) {
      return entry[i + 1].first_tile <= block.index();
    });
    const FactorWork& work = launch[Ref<FactorWork>{entry->job.offset}];
    const std::int64_t own = block.index() - entry->first_tile;
    // The GPU reports a count that is out of range, and has then not advanced it.
    if (const double step = work.tensor.step();
        step < 1 || !base::accepts(base::Range::count, step))
      return;
    if (work.tensor.is_float64) {
      Part::run(FactorOperands<double>{launch, work, own}, shared, block);
    } else {
      Part::run(FactorOperands<float>{launch, work, own}, shared, block);
    }
  }
};

struct RowSums {
  static std::int64_t blocks(const FactorWork& work) {
    return work.blocks_to_sum(work.tensor.rows * work.row_adders);
  }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums& sums, Block& block) {
    const plan::Factoring& tensor = in.work.tensor;
    const int adders = in.work.row_adders;
    const std::int64_t rows = tensor.matrices * tensor.rows;
    const auto row_of = [&](int thread) { return in.index(thread) / adders; };
    block.threads([&](int thread) {
      const std::int64_t row = row_of(thread), begin = tensor.begin() + row * tensor.columns;
      T sum = 0;
      in.work.for_each_pack(begin, row < rows ? begin + tensor.columns : 0, thread % adders, adders,
                            [&](const Place& place) {
                              T values[kFactorPack] = {};
                              in.read_gradient(place, values);
                              sum += in.sum_of_squares(values);
                            });
      sums.set(thread, sum);
    });
    sums.add_up(block, adders);
    block.threads([&](int thread) {
      const std::int64_t row = row_of(thread);
      if (row >= rows || thread % adders != 0) return;
      tensor.sums[tensor.place_of_row(row / tensor.rows, row % tensor.rows)] = sums.of[0][thread];
    });
  }
};

struct BandSums {
  static std::int64_t blocks(const FactorWork& work) {
    return work.blocks_to_sum(work.tensor.columns * work.tensor.bands);
  }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums&, Block& block) {
    const plan::Factoring& tensor = in.work.tensor;
    block.threads([&](int thread) {
      const std::int64_t index = in.index(thread), columns = tensor.columns;
      const std::int64_t matrix = index / columns / tensor.bands;
      if (matrix >= tensor.matrices) return;
      const std::int64_t band = index / columns % tensor.bands, row = tensor.band_start(band);
      reinterpret_cast<T*>(tensor.band_sums)[index] =
          in.sum_of_squares((matrix * tensor.rows + row) * columns + index % columns,
                            tensor.band_start(band + 1) - row, columns);
    });
  }
};

struct ColumnSums {
  static std::int64_t blocks(const FactorWork& work) {
    return work.blocks_to_sum(work.tensor.columns);
  }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums&, Block& block) {
    const plan::Factoring& tensor = in.work.tensor;
    block.threads([&](int thread) {
      const std::int64_t index = in.index(thread), columns = tensor.columns;
      const std::int64_t matrix = index / columns, column = index % columns;
      if (matrix >= tensor.matrices) return;
      const T* const own = reinterpret_cast<T*>(tensor.band_sums) + matrix * tensor.bands * columns;
      double sum = 0;
      for (std::int64_t band = 0; band < tensor.bands; ++band) sum += own[band * columns + column];
      tensor.sums[tensor.place_of_column(matrix, column)] = sum;
    });
  }
};

struct LineBlends {
  static std::int64_t blocks(const FactorWork& work) {
    return work.blocks_by_matrix(work.tensor.lines());
  }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums&, Block& block) {
    const plan::Factoring& tensor = in.work.tensor;
    block.threads([&](int thread) {
      const std::int64_t matrix = in.index(thread) / tensor.lines();
      if (matrix >= tensor.matrices) return;
      tensor.blend_line<T>(tensor.formula.blend<double>(tensor.step()), matrix,
                           in.index(thread) % tensor.lines());
    });
  }
};

/// Each piece of a matrix adds up all of its rows' moments for itself, which spares a launch.
struct LineScales {
  static std::int64_t blocks(const FactorWork& work) {
    return work.blocks_by_matrix(work.line_pieces * work.line_adders);
  }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums& sums, Block& block) {
    const plan::Factoring& tensor = in.work.tensor;
    const int adders = in.work.line_adders;
    const std::int64_t among = in.work.line_pieces * adders;
    block.threads([&](int thread) {
      const std::int64_t matrix = in.index(thread) / among;
      const std::int64_t rows = matrix < tensor.matrices ? tensor.whole_rows : 0;
      const T* const moments = rows > 0 ? &tensor.moment<T>(matrix, 0) : nullptr;
      double sum = 0;
      for (std::int64_t row = thread % adders; row < rows; row += adders) sum += moments[row];
      sums.set(thread, sum);
    });
    sums.add_up(block, adders);
    block.threads([&](int thread) {
      const std::int64_t matrix = in.index(thread) / among;
      if (matrix >= tensor.matrices) return;
      const double mean =
          sums.of[0][thread - thread % adders] / static_cast<double>(tensor.whole_rows);
      for (std::int64_t line = in.index(thread) % among; line < tensor.lines(); line += among) {
        tensor.scale_line<T>(matrix, line, mean);
      }
    });
  }
};

struct DirectionSquares {
  static std::int64_t blocks(const FactorWork& work) { return work.pack_blocks; }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums& sums, Block& block) {
    const FactorWork& work = in.work;
    block.threads([&](int thread) {
      rule::Blend<T> blend{};
      if (!work.tensor.is_matrix) blend = work.tensor.formula.blend<T>(work.tensor.step());
      const bool scales_rate = work.tensor.formula.scales_rate;
      double of_direction = 0, of_weight = 0;
      work.for_each_pack(in.index(thread), [&](const Place& place) {
        Pack<typename FactorOperands<T>::Weights, T, kFactorPack> weights;
        if (scales_rate) weights.fetch(in.array(work.weight), place);
        T values[kFactorPack] = {};
        in.directions(place, &blend, values);
        of_direction += in.sum_of_squares(values);
        weights.decode(work.weight.format, values);
        of_weight += in.sum_of_squares(values);
      });
      sums.set(thread, of_direction, of_weight);
    });
    sums.add_up(block, kThreads);
    block.threads([&](int thread) {
      if (thread < 2) work.block_sums[2 * in.block + thread] = sums.of[thread][0];
    });
  }
};

struct DirectionTotals {
  static std::int64_t blocks(const FactorWork&) { return 1; }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums& sums, Block& block) {
    const FactorWork& work = in.work;
    block.threads([&](int thread) {
      sums.set(thread, 0);
      for (std::int64_t i = thread; i < work.pack_blocks; i += kThreads) {
        sums.of[0][thread] += work.block_sums[2 * i];
        sums.of[1][thread] += work.block_sums[2 * i + 1];
      }
    });
    sums.add_up(block, kThreads);
    block.threads([&](int thread) {
      if (thread == 0) work.tensor.add_to_totals(sums.of[0][0], sums.of[1][0]);
    });
  }
};

struct FactoredMove {
  static std::int64_t blocks(const FactorWork& work) { return work.pack_blocks; }

  template <class T, class Block>
  STEPWELL_INLINE static void run(const FactorOperands<T>& in, FactorSums&, Block& block) {
    const plan::Factoring& tensor = in.work.tensor;
    std::uint32_t terms = 0;
    block.threads([&](int thread) {
      const rule::Move<T> scalars = tensor.move<T>();
      const std::uint32_t key =
          format::draw_key(tensor.seed, tensor.id, static_cast<std::uint64_t>(tensor.step()));
      in.work.for_each_pack(in.index(thread),
                            [&](const Place& place) { terms += move(in, place, scalars, key); });
    });
    if (tensor.checksum) block.add(reinterpret_cast<std::uint64_t*>(tensor.checksum), terms);
  }

  /// Returns the sum of the checksum's terms.
  template <class T>
  STEPWELL_INLINE static std::uint32_t move(const FactorOperands<T>& in, const Place& place,
                                            const rule::Move<T>& scalars, std::uint32_t key) {
    using Plain = typename FactorOperands<T>::Plain;
    using Weights = typename FactorOperands<T>::Weights;
    const FactorWork& work = in.work;
    T u[kFactorPack] = {}, p[kFactorPack] = {}, other[kFactorPack] = {};
    const auto weights = in.template fetch<Weights>(work.weight, place);
    in.directions(place, nullptr, u);
    weights.decode(work.weight.format, p);
    if (work.momentum.stream.main) {
      in.template read<Plain>(work.momentum, place, other);
      STEPWELL_UNROLL
      for (int i = 0; i < kFactorPack; ++i) p[i] = scalars.with_momentum(p[i], u[i], other[i]);
      in.template write<Plain>(work.momentum, place, other);
    } else {
      STEPWELL_UNROLL
      for (int i = 0; i < kFactorPack; ++i) p[i] = scalars.without_momentum(p[i], u[i]);
    }
    const std::uint32_t terms = in.template write<Weights>(work.weight, place, p, key);
    if (!work.average.stream.main) return terms;
    in.template read<Weights>(work.weight, place, p);  // As it has been rounded.
    in.template read<Plain>(work.average, place, other);
    const auto gain = static_cast<T>(1 - work.tensor.ema_decay);
    STEPWELL_UNROLL
    for (int i = 0; i < kFactorPack; ++i) other[i] = rule::averaged(other[i], p[i], gain);
    in.template write<Plain>(work.average, place, other);
    return terms;
  }
};

using FactorKernels =
    TypeList<Factored<RowSums>, Factored<BandSums>, Factored<ColumnSums>, Factored<LineBlends>,
             Factored<LineScales>, Factored<DirectionSquares>, Factored<DirectionTotals>,
             Factored<FactoredMove>>;

}  // namespace stepwell::cuda
