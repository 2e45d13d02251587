// One block of each of a rule's buffers, in a fused loop. It is compiled for each instruction set.
#pragma once

#include "cpu/stochastic_block.h"

namespace stepwell::cpu::STEPWELL_ISA {

template <class T>
STEPWELL_INLINE Segment<T> flush_subnormals(Segment<T> x) {
  return {lane::flush_subnormal(x.left), lane::flush_subnormal(x.right)};
}

/// The format of a rule's buffer k, where those that may be compact are of this family.
template <class Rule, class Family, std::size_t k>
using StateFormat = std::conditional_t<Rule::kState[k].precision == rule::Precision::chosen,
                                       format::MomentFormat<Rule, Family, k>,
                                       format::Exact<typename Family::Value>>;

/// The values of a rule's buffers in one segment, as the two arrays that the rule takes.
template <class T>
struct SegmentState {
  Simd<T> left[kMaxMoments], right[kMaxMoments];
};

/// The blocks of a rule's buffers, from number k on. Each may have a format of its own.
template <class Rule, class Family, Order order, std::size_t k = 0,
          bool kExists = (k < Rule::kState.size())>
class StateBlocks {
 public:
  using Format = StateFormat<Rule, Family, k>;
  using T = typename Family::Value;
  using Rest = StateBlocks<Rule, Family, order, k + 1>;

  template <int kCount>
  STEPWELL_INLINE static void prefetch(const Streams& streams, std::int64_t first) {
    prefetch_block<Format, kCount>(streams.of[kFirstMoment + k], first);
    Rest::template prefetch<kCount>(streams, first);
  }

  STEPWELL_INLINE StateBlocks(const Streams& streams, std::int64_t first)
      : block_(streams.of[kFirstMoment + k], first), rest_(streams, first) {}

  STEPWELL_INLINE void get(int segment, SegmentState<T>& state) const {
    const Segment<T> values = block_.get(segment);
    state.left[k] = values.left;
    state.right[k] = values.right;
    rest_.get(segment, state);
  }

  STEPWELL_INLINE void put(int segment, const SegmentState<T>& state, Words noise) {
    block_.put(segment, flush_subnormals<T>({state.left[k], state.right[k]}),
               format::draw(noise, kFirstMoment + k));
    rest_.put(segment, state, noise);
  }

  // The rest is for 8-bit blocks.

  STEPWELL_INLINE bool find_tops() {
    bool may_cut = rest_.find_tops();
    if constexpr (format::Scaled<Format>) may_cut |= block_.find_top();
    return may_cut;
  }

  template <bool kSigned>
  STEPWELL_INLINE void cut(bool& has_cut) {
    if constexpr (format::Scaled<Format>) {
      if constexpr (Format::kIsSigned == kSigned) block_.cut(has_cut);
    }
    rest_.template cut<kSigned>(has_cut);
  }

  STEPWELL_INLINE void finish() {
    if constexpr (format::Scaled<Format>) block_.finish();
    rest_.finish();
  }

 private:
  Block<Format, T, order> block_;
  Rest rest_;
};

/// Past the last buffer.
template <class Rule, class Family, Order order, std::size_t k>
class StateBlocks<Rule, Family, order, k, false> {
 public:
  template <int>
  STEPWELL_INLINE static void prefetch(const Streams&, std::int64_t) {}
  STEPWELL_INLINE StateBlocks(const Streams&, std::int64_t) {}
  STEPWELL_INLINE void get(int, const auto&) const {}
  STEPWELL_INLINE void put(int, const auto&, Words) {}
  STEPWELL_INLINE bool find_tops() { return false; }
  template <bool>
  STEPWELL_INLINE void cut(bool&) {}
  STEPWELL_INLINE void finish() {}
};

}  // namespace stepwell::cpu::STEPWELL_ISA
